"""The package's exception and warning."""


class MemleakError(ValueError):
    """A setting, an argument or a file cannot be used. The message names it and the cause."""


class MemleakWarning(UserWarning):
    """A health check found something that weakens a verdict or endangers the real job."""
