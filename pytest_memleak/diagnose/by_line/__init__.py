"""Finds the line that takes memory or handles, by reading a counter after each line."""
