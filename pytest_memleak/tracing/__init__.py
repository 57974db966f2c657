"""Follows running code line by line, reads its source, and says whose code it is."""
