"""Numba calls this in every program. It lies outside the package so as not to import that."""

import importlib
import sys


def register() -> None:
    if "mpicoll" in sys.modules:
        importlib.import_module("mpicoll._compiled")
