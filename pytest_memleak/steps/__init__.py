"""The sources of steps. Each calls `Measurement.tick` once a step has finished."""
