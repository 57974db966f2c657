"""Count steps, and fill a recording with samples until it is decided."""
