"""What the kernels need beyond Numba's language: raw memory, atomics and C calls."""

from __future__ import annotations

import inspect
import platform
import time
from collections.abc import Callable
from typing import Any, TypeVar

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from mpicoll._native.front_end import OPTIONS
from mpicoll._native.layout import CACHE_LINE, WORD
from mpicoll._native.word_types import Address, Object, Pointer

_OPTIONS = {**OPTIONS, "no_cfunc_wrapper": True}
Function = TypeVar("Function", bound=Callable[..., Any])
Struct = TypeVar("Struct")


def helper(function: Function) -> Function:
    """Marks a function that kernels call."""
    return register_jitable(**_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """The same, for one that must be compiled anew for the constants at each call."""
    return register_jitable(**_OPTIONS, forceinline=True)(function)


_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_X86 = platform.machine() in ("x86_64", "AMD64")
_ARM = platform.machine() in ("aarch64", "arm64")

Emitter = Callable[..., Any]


def _define(result: Any, parameters: list[Any], emit: Emitter) -> Any:
    """An intrinsic whose body is `emit(context, builder, *arguments)`."""

    def codegen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        value = emit(context, builder, *arguments)
        return context.get_dummy_value() if result is types.void else value

    typed = result(*parameters), codegen

    def typing(*_: Any) -> Any:
        return typed

    # Numba reads an intrinsic's arity from the signature of its typing function.
    names = [f"argument{index}" for index in range(len(parameters) + 1)]
    arity = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(typing)["__signature__"] = inspect.Signature(arity)
    return intrinsic(typing)


def _on_words(result: Any, count: int, emit: Emitter) -> Any:
    return _define(result, [types.int64] * count, emit)


def _cast_to(target: Any) -> Any:
    def emit(context: Any, builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, context.get_value_type(target))

    return _define(target, [types.int64], emit)


def pointer_to(element: Any) -> Callable[[Address], Pointer[Any]]:
    """A function that turns an address into a pointer, to be indexed like an array."""
    return _cast_to(types.CPointer(element))


def record_at(record: type[Struct]) -> Callable[[Address], Struct]:
    """A function that gives the fields of a record of `layout`, where it lies."""
    return fields_of(record)


def fields_of(record: Any) -> Callable[[Any], Any]:
    """The same for an Object of one of the classes in `records`."""
    fields = np.dtype([(name, np.int64) for name in record._fields], align=True)
    return _cast_to(numba.from_dtype(fields))


def reinterpret(source: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, value: Any) -> Any:
        return builder.bitcast(value, context.get_value_type(target))

    return _define(target, [source], emit)


c_ints: Callable[[Address], Pointer[int]] = pointer_to(types.int32)
# These three are one function. They differ only in what mypy takes the words to stand for.
_any_words = pointer_to(types.int64)
words: Callable[[Address], Pointer[int]] = _any_words
addresses: Callable[[Address], Pointer[Address]] = _any_words
objects: Callable[[Address], Pointer[Object]] = _any_words


def float16_instructions() -> tuple[Any, Any] | None:
    """Functions that widen and narrow the bits of a float16, if the processor has them."""
    if not (_ARM or (_X86 and llvm.get_host_cpu_features().get("f16c"))):
        return None

    def widen(context: Any, builder: Any, bits: Any) -> Any:
        return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())

    def narrow(context: Any, builder: Any, value: Any) -> Any:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))

    return _define(types.float32, [types.uint16], widen), _define(
        types.uint16, [types.float32], narrow
    )


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _I64.as_pointer())


def _load_acquire(context: Any, builder: Any, address: Any) -> Any:
    return builder.load_atomic(_word(builder, address), "acquire", WORD)


load_acquire: Callable[[Address], int] = _on_words(types.int64, 1, _load_acquire)


def _store_release(context: Any, builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _word(builder, address), "release", WORD)


store_release: Callable[[Address, int], None] = _on_words(types.void, 2, _store_release)


def _compare_and_swap(context: Any, builder: Any, address: Any, old: Any, new: Any) -> Any:
    outcome = builder.cmpxchg(_word(builder, address), old, new, "seq_cst", "seq_cst")
    return builder.extract_value(outcome, 1)


compare_and_swap: Callable[[Address, int, int], bool] = _on_words(
    types.boolean, 3, _compare_and_swap
)


def _fetch_and_add(context: Any, builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", _word(builder, address), amount, "seq_cst")


fetch_and_add: Callable[[Address, int], int] = _on_words(types.int64, 2, _fetch_and_add)


def _full_fence(context: Any, builder: Any) -> None:
    builder.fence("seq_cst")


full_fence: Callable[[], None] = _on_words(types.void, 0, _full_fence)


def _call_by_name(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


def _pause(context: Any, builder: Any) -> None:
    """Tell the core that this is a spin loop."""
    if _X86:
        _call_by_name(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
    elif _ARM:
        _call_by_name(builder, "llvm.aarch64.hint", ir.VoidType(), [_I32(1)])


pause: Callable[[], None] = _on_words(types.void, 0, _pause)


def _stream_line(context: Any, builder: Any, target: Any, source: Any) -> None:
    """Copy one cache line to an aligned target, past the cache."""
    line = ir.VectorType(_I64, CACHE_LINE // WORD).as_pointer()
    value = builder.load(builder.inttoptr(source, line), align=1)
    store = builder.store(value, builder.inttoptr(target, line), align=CACHE_LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


stream_line: Callable[[Address, Address], None] = _on_words(types.void, 2, _stream_line)


def _prefetcher(to_write: bool) -> Callable[[Address], None]:
    """A function that starts fetching a cache line. It never faults."""

    def emit(context: Any, builder: Any, address: Any) -> None:
        line, keep, data = builder.inttoptr(address, _I8.as_pointer()), _I32(3), _I32(1)
        arguments = [line, _I32(int(to_write)), keep, data]
        _call_by_name(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    return _define(types.void, [types.int64], emit)


prefetch_to_read, prefetch_to_write = _prefetcher(False), _prefetcher(True)


def _stream_fence(context: Any, builder: Any) -> None:
    """Order streamed lines before later stores. On x86 a release store does not."""
    if _X86:
        _call_by_name(builder, "llvm.x86.sse.sfence", ir.VoidType(), [])


stream_fence: Callable[[], None] = _on_words(types.void, 0, _stream_fence)


def _copy_bytes(context: Any, builder: Any, target: Any, source: Any, nbytes: Any) -> None:
    to, start = (builder.inttoptr(address, _I8.as_pointer()) for address in (target, source))
    cgutils.raw_memcpy(builder, to, start, nbytes, 1)


copy_bytes: Callable[[Address, Address, int], None] = _on_words(types.void, 3, _copy_bytes)


def _stack_bytes(context: Any, builder: Any, nbytes: Any) -> Any:
    """Scratch memory that lasts until the calling function returns. Never use it in a loop."""
    space = builder.alloca(_I8, nbytes)
    space.align = CACHE_LINE
    return builder.ptrtoint(space, _I64)


stack_bytes: Callable[[int], Address] = _on_words(types.int64, 1, _stack_bytes)


def indirect_call(count: int, result: Any = types.int64) -> Any:
    """A function that calls the address in its first argument with `count` more.

    Give it an annotation, which is all that tells mypy what those are.
    """

    def emit(context: Any, builder: Any, address: Any, *arguments: Any) -> Any:
        prototype = ir.FunctionType(context.get_value_type(result), [_I64] * count)
        return builder.call(builder.inttoptr(address, prototype.as_pointer()), arguments)

    return _define(result, [types.int64] * (count + 1), emit)


def c_function(name: str, result: Any, *parameters: Any) -> Any:
    def emit(context: Any, builder: Any, *arguments: Any) -> Any:
        return _call_by_name(builder, name, context.get_value_type(result), list(arguments))

    return _define(result, list(parameters), emit)


sched_yield: Callable[[], int] = c_function("sched_yield", types.int32)
_clock_gettime = c_function("clock_gettime", types.int32, types.int32, types.int64)
_MONOTONIC = time.CLOCK_MONOTONIC


@helper
def now() -> int:
    moment = stack_bytes(2 * WORD)
    _clock_gettime(_MONOTONIC, moment)
    return words(moment)[0] * 1_000_000_000 + words(moment)[1]


def _text_in_code(context: Any, builder: Any, text: str) -> Any:
    return builder.ptrtoint(context.insert_const_string(builder.module, text), _I64)


def c_text(text: str) -> Callable[[], Address]:
    """A function that gives the address of a constant C string."""
    return _define(types.int64, [], lambda context, builder: _text_in_code(context, builder, text))


def _type_requirement(typing_context: Any, condition: Any, violation: Any) -> Any:
    message = f"mpicoll: assertion failed: {violation.literal_value}\n"

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.if_then(builder.not_(arguments[0]), likely=False):
            text = _text_in_code(context, builder, message)
            _call_by_name(builder, "write", _I64, [_I64(2), text, _I64(len(message))])
            _call_by_name(builder, "abort", ir.VoidType(), [])
        return context.get_dummy_value()

    return types.void(types.boolean, violation), emit


#: Unless the condition holds, it prints a constant text and aborts. See `assertions`.
require: Callable[[bool, str], None] = intrinsic(prefer_literal=True)(_type_requirement)


def c_object(name: str) -> Callable[[], Object]:
    """A function that gives the Python object which lies at a symbol."""

    def emit(context: Any, builder: Any) -> Any:
        variable = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, _I8, name)
        return builder.ptrtoint(variable, _I64)

    return _define(types.int64, [], emit)
