"""Loading kernels into the process, compiling them first if the cache lacks them."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from mpicoll._model.arithmetic import Custom
from mpicoll._native import cache, capi, catalogue, records, structs, upcalls
from mpicoll._native.word_types import Address

_NUMBA_THAT_WORKS = ("0.62", "0.68")

_lock = threading.RLock()
#: Of the kernels that are loaded, by address.
names: dict[int, str] = {}
#: The kernel that is being loaded or compiled, if any.
awaited: list[str] = []


class Kernel(NamedTuple):
    address: Address  # for native callers
    call: Callable[..., int]  # for Python: a built-in function that releases the GIL


@functools.cache
def load(name: str, *parameters: str) -> Kernel:
    """The kernel "module.function". Given parameters, that function builds the kernel."""
    with _lock:
        awaited.append(name)
        try:
            return _load(name, parameters)
        finally:
            awaited.pop()


def store(name: str, *parameters: str) -> None:
    """See to it that the cache has a kernel, without loading it."""
    cache.fetch(_symbol(name, parameters), _target_name(), lambda: _build(name, parameters))


def is_stored(name: str, *parameters: str) -> bool:
    return cache.has(_symbol(name, parameters), _target_name())


@functools.cache
def _load(name: str, parameters: tuple[str, ...]) -> Kernel:
    import llvmlite.binding as llvm

    engine, symbol = _engine(), _symbol(name, parameters)
    build = functools.partial(_build, name, parameters)
    if _is_custom(parameters):
        code = build()
    else:
        meanwhile = functools.partial(_help_with, (name, *parameters))
        code = cache.fetch(symbol, _target_name(), build, meanwhile)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    entry = engine.get_function_address(f"{symbol}_python")
    address = Address(engine.get_function_address(symbol))
    names[address] = f"{name}[{', '.join(parameters)}]" if parameters else name
    return Kernel(address, capi.builtin(symbol, entry))


def _help_with(awaited: catalogue.Entry) -> None:
    """While another rank compiles a kernel, compile those that are likely to be needed next."""
    for entry in catalogue.likely_after(awaited):
        name, parameters = entry[0], entry[1:]
        build = functools.partial(_build, name, parameters)
        cache.fetch_unless_busy(_symbol(name, parameters), _target_name(), build)


def _is_custom(parameters: tuple[str, ...]) -> bool:
    return any(isinstance(word, Custom) for word in parameters)


def _symbol(name: str, parameters: tuple[str, ...]) -> str:
    words = [f"custom{id(word)}" if isinstance(word, Custom) else word for word in parameters]
    return "_".join(("mpicoll", *name.split("."), *words))


def _build(name: str, parameters: tuple[str, ...]) -> bytes:
    try:
        return _compile(name, parameters)
    except Exception as error:
        if _is_custom(parameters) or isinstance(error, MemoryError | OSError):
            raise
        raise RuntimeError(_advice_on_versions(name)) from error


def _advice_on_versions(kernel: str) -> str:
    """The kernels use parts of Numba and llvmlite that a new release may change."""
    from importlib.metadata import version

    (oldest, newest), llvmlite = _NUMBA_THAT_WORKS, version("llvmlite")
    return (
        f"mpicoll cannot compile its kernel {kernel} with Numba {version('numba')} and llvmlite "
        f"{llvmlite}; Numba {oldest} to {newest} work, each with its own llvmlite, so try "
        f"`pip install 'numba=={newest}.*'`"
    )


def _compile(name: str, parameters: tuple[str, ...]) -> bytes:
    from mpicoll._native import compiler

    _engine()  # Numba links what it compiles, and needs our symbols for that
    module, attribute = name.split(".")
    function = getattr(importlib.import_module(f"mpicoll._native.kernels.{module}"), attribute)
    with compiler.plain_numba():
        kernel, symbol = (
            function(*parameters) if parameters else function,
            _symbol(name, parameters),
        )
        return compiler.compile_kernel(kernel, symbol, _target_machine(), _is_custom(parameters))


@functools.cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    structs.check()
    llvm.add_symbol(records.RUNTIME_SYMBOL, id(records.runtime))
    llvm.add_symbol(upcalls.UPCALLS_SYMBOL, id(upcalls.upcalls))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    # MPI_Finalize runs after the interpreter has gone, and may still call a reduction kernel.
    return capi.keep_forever(engine)


@functools.cache
def _processor() -> tuple[str, str]:
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm.get_host_cpu_name(), features


def _target_name() -> str:
    import llvmlite
    import llvmlite.binding as llvm

    return " ".join((llvmlite.__version__, llvm.get_process_triple(), *_processor()))


def _target_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, features, opt=3, codemodel="jitdefault", jit=True)
