"""Start ranks, and let them agree on when to stop and on their result."""
