"""Arms a Python that has this package on its PYTHONPATH, where it reads no `.pth` file.

The watcher puts this folder first on the job's PYTHONPATH. It takes itself off `sys.path` again,
and then imports the `sitecustomize` that it has hidden, if there is one.
"""

import importlib.util
import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
del sys.modules[__name__]
if "PYTEST_MEMLEAK_JOB" in os.environ and importlib.util.find_spec("pytest_memleak"):
    if "PYTEST_MEMLEAK_SIMULATION" in os.environ:
        importlib.import_module("pytest_memleak.simulate.activation").activate()
    importlib.import_module("pytest_memleak.command.hook").arm()
importlib.import_module(__name__)  # Python ignores the error if there is none
