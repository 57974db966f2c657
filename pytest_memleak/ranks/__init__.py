"""Start ranks, let them agree on when to stop, and merge what they measured."""
