"""The state machine that takes a measurement from its first step to its result."""
