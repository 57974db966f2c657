"""Each module reads one kind of memory."""
