import importlib
import os


def test_release(memleak):
    memleak(importlib.import_module(f"releases.{os.environ['CASE']}").build())
