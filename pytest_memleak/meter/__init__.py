"""Count steps, sample, and turn the samples into a result. Every way of stepping drives a `Run`."""
