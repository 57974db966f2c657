"""The phases of one measurement. Every way of stepping drives a `Run`."""
