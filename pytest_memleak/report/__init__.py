"""Read, compare and render results. Nothing here imports torch or pytest."""
