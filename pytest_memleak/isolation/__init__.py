"""Runs a test in fresh processes."""
