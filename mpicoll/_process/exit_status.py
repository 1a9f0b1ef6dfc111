"""Learning the status with which the process is about to exit.

Python tells no hook and no exit handler of an uncaught SystemExit. But it reads the exception's
`code`, and is the only one to do so with no Python frame below. So that attribute is watched.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from mpicoll._native import capi, structs

_METH_VARARGS = 1


def status_of(error: BaseException) -> int:
    """That of a process which this exception ends."""
    if not isinstance(error, SystemExit):
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    if error.code is None:
        return 0
    return error.code % 256 if isinstance(error.code, int) else 1


def watch(on_exit: Callable[[SystemExit], None]) -> None:
    """Have `on_exit` called with an uncaught SystemExit, before the exit handlers run."""
    (attributes,) = gc.get_referents(SystemExit.__dict__)
    plain = attributes["code"]

    def get_code(error: SystemExit) -> Any:
        if sys._getframe().f_back is None:
            on_exit(error)
        return plain.__get__(error)

    attributes["code"] = property(get_code, plain.__set__, plain.__delete__, plain.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        _make_exit_raise_an_instance()


class _RaisingInstance(types.ModuleType):
    """A function whose owner is a module prints and pickles as a plain function."""

    def __call__(self, status: Any = None, /) -> NoReturn:
        raise SystemExit if status is None else SystemExit(status)


def _make_exit_raise_an_instance() -> None:
    """On Python 3.11, `sys.exit` makes no exception object unless some handler needs one.

    It is changed in place, since `sys.exit(main())` has looked it up before `main` imports us.
    """
    if not isinstance(sys.exit, types.BuiltinFunctionType):
        return
    call_owner = ctypes.cast(ctypes.pythonapi.PyObject_CallObject, ctypes.c_void_p).value or 0
    text = sys.exit.__doc__ or ""
    definition = capi.lasting_structure("PPiP", "exit", call_owner, _METH_VARARGS, text)
    structs.check()
    for offset, word in (
        (structs.BUILTIN_DEFINITION, definition),
        (structs.BUILTIN_OWNER, id(capi.keep_forever(_RaisingInstance("sys")))),
        (structs.BUILTIN_VECTORCALL, 0),
    ):
        ctypes.c_int64.from_address(id(sys.exit) + offset).value = word
