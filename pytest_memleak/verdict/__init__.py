"""From a recording and the settings to a verdict and a result. Nothing here reads a process."""
