"""The package's exception and warning."""


class MemleakError(ValueError):
    """A setting, an argument or a file cannot be used. The message names it and the cause."""


class MemleakWarning(UserWarning):
    """A health check found something that weakens a verdict or endangers the real job."""


def from_a_signal_handler(error: BaseException) -> bool:
    """Returns True if a signal handler of the job raised the error, which must then be passed on.

    A handler is recognised by its argument, which is the frame that it interrupted.
    """
    trace = error.__traceback__
    while trace:
        frame, trace = trace.tb_frame, trace.tb_next
        values = [*frame.f_locals.values()]
        values += (item for value in values[:] if type(value) is tuple for item in value)
        ours = str(frame.f_globals.get("__name__")).startswith("pytest_memleak.")
        if frame.f_back and not ours and any(value is frame.f_back for value in values):
            return True
    return False
