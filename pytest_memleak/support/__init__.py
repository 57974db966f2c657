"""Plumbing that every part uses, and that knows nothing about memory."""
