"""Finds what no variable leads to, by following the objects that outlive their step."""
