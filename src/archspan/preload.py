"""Imports the large libraries, and keeps the garbage collector off their million objects."""

import gc
import importlib
import sys


def preload_libraries() -> None:
    """Each collection would walk them, as they load and again at exit, which takes seconds."""
    # Once torch is there, a frozen cycle could hold a tensor for ever.
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.collect()
    gc.disable()
    try:
        importlib.import_module("transformers.modeling_utils")
        gc.freeze()
    finally:
        gc.enable()
