"""Reads from the running code what it will do later. docs/ahead.md describes how."""
