"""Reads, writes and renders reports. Nothing here imports torch or pytest."""
