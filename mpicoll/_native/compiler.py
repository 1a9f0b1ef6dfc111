"""Turning a Numba function into object code that runs without Numba."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
import numba

from mpicoll._native.front_end import OPTIONS


def compile_kernel(
    function: Callable[..., int], symbol: str, machine: Any, is_custom: bool
) -> bytes:
    """Object code that exports `symbol` to C, and `symbol_python` as a METH_FASTCALL function."""
    parameters = inspect.signature(function).parameters.values()
    is_object = [parameter.annotation == "Arrays" for parameter in parameters]
    signature = numba.int64(*[numba.int64] * len(is_object))
    # With the options of a helper, since Numba compiles those anew for each set of their caller's.
    compiled = numba.cfunc(signature, **OPTIONS)(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    entries = llvm.parse_assembly(_entry_points(symbol, compiled.native_name, is_object))
    entries.triple, entries.data_layout = module.triple, module.data_layout
    module.link_in(entries)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in (symbol, f"{symbol}_python"):
            value.linkage = "internal"
    # Only after a first round does LLVM see that no helper takes Numba's path for exceptions.
    for level in (1, 3):
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(level))
        passes.getModulePassManager().run(module, passes)
    _check_self_contained(module, symbol, is_custom)
    code: bytes = machine.emit_object(module)
    return code


@contextlib.contextmanager
def plain_numba() -> Iterator[None]:
    """Set aside the debugging switches that users set for their own functions."""
    numba.config.reload_config()
    saved = numba.config.DISABLE_JIT, numba.config.BOUNDSCHECK
    numba.config.DISABLE_JIT, numba.config.BOUNDSCHECK = 0, None
    # Numba makes so many objects that collecting would take a fifth of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with _without_colorama(), warnings.catch_warnings():
            warnings.simplefilter("ignore", numba.NumbaWarning)
            yield
    finally:
        numba.config.DISABLE_JIT, numba.config.BOUNDSCHECK = saved
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def _without_colorama() -> Iterator[None]:
    """Numba would start it even without an error, and it then adds an escape code to stdout."""
    names = vars(numba.core.errors)
    shell, names["ColorShell"] = names.get("ColorShell"), contextlib.nullcontext
    try:
        yield
    finally:
        names["ColorShell"] = shell


def _entry_points(symbol: str, body: str, is_object: list[bool]) -> str:
    arguments = ", ".join(f"i64 %value{index}" for index in range(len(is_object)))
    unboxing = "".join(
        f"""
        %place{index} = getelementptr ptr, ptr %arguments, i64 {index}
        %object{index} = load ptr, ptr %place{index}
        %value{index} = """
        + (
            f"ptrtoint ptr %object{index} to i64"
            if passed_as_is
            else f"call i64 @PyLong_AsLongLong(ptr %object{index})"
        )
        for index, passed_as_is in enumerate(is_object)
    )
    return f"""
    declare i64 @"{body}"({arguments})
    declare i64 @PyLong_AsLongLong(ptr)
    declare ptr @PyLong_FromLongLong(i64)
    declare ptr @PyEval_SaveThread()
    declare void @PyEval_RestoreThread(ptr)

    define i64 @{symbol}({arguments}) noinline {{
        %result = call i64 @"{body}"({arguments})
        ret i64 %result
    }}

    define ptr @{symbol}_python(ptr %self, ptr %arguments, i64 %count) {{
        {unboxing}
        %thread = call ptr @PyEval_SaveThread()
        %result = call i64 @{symbol}({arguments})
        call void @PyEval_RestoreThread(ptr %thread)
        %boxed = call ptr @PyLong_FromLongLong(i64 %result)
        ret ptr %boxed
    }}
    """


def _check_self_contained(module: Any, symbol: str, is_custom: bool) -> None:
    """A kernel that can raise or allocate needs Numba's runtime, and would crash the loader."""
    process = ctypes.CDLL(None)
    missing = [
        function.name
        for function in module.functions
        if function.is_declaration
        and not function.name.startswith("llvm.")
        and not hasattr(process, function.name)
    ]
    # A custom op is never stored, so it may use Numba's mathematics.
    if is_custom and any(name.startswith(("NRT_", "numba_gil_")) for name in missing):
        raise TypeError("it can raise an exception or allocate memory")
    if missing and not is_custom:
        raise RuntimeError(f"the kernel {symbol} depends on Numba's runtime: {missing}")
