"""The model of a trace: a drift with its interval, and jumps. Pure functions of arrays."""
