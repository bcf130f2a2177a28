"""Finding what a test needs beside the package. Under `REQUIRE_INSTALLED`, as in CI, its absence is a failure."""

import ctypes.util
import importlib.util
import os

import pytest


def need(found, name):
    """Return what was found. If that is nothing, skip the test, or fail it where everything should be there."""
    if not found:
        end = pytest.fail if os.environ.get("REQUIRE_INSTALLED") else pytest.skip
        end(f"{name} is not installed")
    return found


def need_library(name):
    """Return the shared library's name as `LD_PRELOAD` takes it."""
    return need(ctypes.util.find_library(name), f"lib{name}")


def need_module(name):
    """Import the module. One that is there but broken always fails the test."""
    need(importlib.util.find_spec(name), name)
    return importlib.import_module(name)
