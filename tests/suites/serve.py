"""A job without torch: serve.py STEPS BYTES_KEPT [WHAT HAPPENS AFTERWARDS, as Python]."""

import gc
import os
import pathlib
import signal
import sys
import time

kept = []
steps, size = map(int, sys.argv[1:3])


def note(number, _):
    with open("signals", "a") as file:
        print(signal.Signals(number).name, file=file)


def handle(depth=1):
    """Calls itself."""
    if depth:
        return handle(depth - 1)
    if size:
        kept.append(bytes(size))  # culprit: serve


def main():
    for _ in range(steps):  # culprit: loop
        handle()
    assert not {"torch"} & sys.modules.keys()
    assert handle.__doc__ and not gc.get_freeze_count() > 2000
    pathlib.Path("ready").write_text(str(os.getpid()))
    exec("".join(sys.argv[3:]), globals() | {"time": time})


if __name__ == "__main__":
    main()
