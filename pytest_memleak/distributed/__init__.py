"""Lets the ranks of a job agree on when to stop, and on their result."""
