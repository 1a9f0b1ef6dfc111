"""What `numba.njit` code can do with bound calls, groups and lazy results.

Importing this teaches Numba. The addresses of kernels come in with the arguments, so that
compiled code holds none and may be cached.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, errors
from numba.core.imputils import impl_ret_borrowed, lower_builtin, lower_cast, lower_constant
from numba.core.typing import templates
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    models,
    overload,
    register_model,
    unbox,
)
from numba.np.numpy_support import as_dtype
from numba.parfors import parfor_lowering

from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls.bound import BoundCall, refuse_changed_arrays
from mpicoll._calls.reduce_op import check_reducible, resolve_op
from mpicoll._collectives.all_reduce import all_reduce
from mpicoll._collectives.bind import bind
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import resolve_group
from mpicoll._native import capi
from mpicoll._native.layout import START, WAIT
from mpicoll._native.loader import load

_WORD = ir.IntType(64)
#: Numba counts the references to it, and it holds one to a Python object.
_OWNER = types.MemInfoPointer(types.voidptr)
#: The name of a variable in all code that makes a collective.
_MARK = "mpicoll.makes_collective"


def _call_kernel(builder: Any, address: Any, *arguments: Any) -> Any:
    """One that gives 0 has set a Python exception."""
    if _MARK not in builder.module.globals:
        mark = ir.GlobalVariable(builder.module, _WORD, _MARK)
        mark.linkage, mark.initializer = "common", _WORD(0)  # which no optimisation removes
    prototype = ir.FunctionType(_WORD, [_WORD] * len(arguments))
    return builder.call(builder.inttoptr(address, prototype.as_pointer()), arguments)


def _raise_unless(context: Any, builder: Any, outcome: Any) -> None:
    """If it is 0, pass on the Python exception that has been set."""
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, outcome)):
        context.call_conv.return_exc(builder)


def _model_of_fields(manager: Any, kind: Any) -> Any:
    return manager.lookup(kind.fields)


def _unboxed(kind: Any, value: Any, c: Any, function: Any) -> Any:
    """The argument as `kind`, once it has passed through a function of this module."""
    callee = c.pyapi.unserialize(c.pyapi.serialize_object(function))
    plain = c.pyapi.call_function_objargs(callee, [value])
    c.pyapi.decref(callee)
    result = cgutils.alloca_once_value(c.builder, c.context.get_constant_null(kind))
    failed = cgutils.alloca_once_value(c.builder, cgutils.true_bit)
    with c.builder.if_then(cgutils.is_not_null(c.builder, plain)):
        native = c.unbox(kind, plain)
        c.builder.store(native.value, result)
        c.builder.store(native.is_error, failed)
        c.pyapi.decref(plain)  # the argument keeps alive all that the native value refers to
    return NativeValue(c.builder.load(result), is_error=c.builder.load(failed))


# Lazy results


class LazyArrayType(types.Array):
    """An array in every way, but for the wait as it is passed."""

    def __init__(self, plain: Any) -> None:
        options = {"readonly": not plain.mutable, "aligned": plain.aligned}
        super().__init__(plain.dtype, plain.ndim, plain.layout, name=f"lazy {plain}", **options)


register_model(LazyArrayType)(models.ArrayModel)


def _awaited(result: AsyncCollectiveTensor) -> Any:
    return result.wait()


@unbox(LazyArrayType)
def _unbox_lazy(kind: Any, value: Any, c: Any) -> Any:
    return _unboxed(kind.copy(), value, c, _awaited)


@lower_cast(LazyArrayType, types.Array)
@lower_cast(types.Array, LazyArrayType)
@lower_cast(LazyArrayType, LazyArrayType)
def _same_array(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return value


def type_of_lazy(result: AsyncCollectiveTensor) -> Any:
    if not isinstance(array := result._array, np.ndarray):
        raise AttributeError("only a result on the host is an array to Numba")
    if (key := _type_key(array)) not in _lazy_types:
        _lazy_types[key] = LazyArrayType(numba.typeof(np.asarray(array)))
    return _lazy_types[key]


def _type_key(array: np.ndarray) -> tuple[Any, ...]:
    """All that its Numba type depends on. Making a type takes as long as a hundred small calls."""
    flags = array.flags
    layout = flags.c_contiguous, flags.f_contiguous
    return array.dtype, array.ndim, layout, flags.writeable, flags.aligned


_lazy_types: dict[Any, Any] = {}


# Bound calls


class BoundCallType(types.Callable):
    """Natively, a tuple of the object's address, a kernel's, `out` or None, and an _OWNER.

    The last keeps the object alive in a jitclass or a typed list.
    """

    def __init__(self, result: Any, makes_results: bool) -> None:
        self.result, self.makes_results = result, makes_results
        out = types.none if makes_results else result
        self.fields = types.Tuple((types.int64, types.int64, out, _OWNER))
        # Numba's cache knows a type by its name, which must therefore change with the fields.
        super().__init__(f"BoundCall({'new' if makes_results else 'out'}={result})")

    def get_call_type(self, context: Any, arguments: Any, options: Any) -> Any:
        if arguments or options:
            raise errors.TypingError("a bound call takes no arguments; write to its arrays")
        return templates.signature(self.result, recvr=self)

    def get_call_signatures(self) -> Any:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return "BoundCall.__call__"


register_model(BoundCallType)(_model_of_fields)


@templates.infer_getattr
class _Methods(templates.AttributeTemplate):
    key = BoundCallType

    @templates.bound_function("BoundCall.start")
    def resolve_start(self, call: Any, arguments: Any, options: Any) -> Any:
        return None if arguments or options else templates.signature(types.none)

    @templates.bound_function("BoundCall.wait")
    def resolve_wait(self, call: Any, arguments: Any, options: Any) -> Any:
        if arguments or options:
            raise errors.TypingError(
                "in compiled code wait() takes no timeout; bind the call with "
                "config=Config(timeout=...)"
            )
        return templates.signature(call.result)


def _use(actions: int, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, (address, kernel, out, _) = signature.args[0], cgutils.unpack_tuple(builder, arguments[0])
    if actions & WAIT and kind.makes_results:
        return _new_result(context, builder, kind.result, kernel, address, _WORD(actions))
    _raise_unless(context, builder, _call_kernel(builder, kernel, address, _WORD(actions)))
    if actions & WAIT:
        return impl_ret_borrowed(context, builder, kind.result, out)
    return context.get_dummy_value()


def _new_result(context: Any, builder: Any, kind: Any, *call: Any) -> Any:
    """Its arrays refer to Python's, which the bound call thus leaves alone while they are held."""
    python = context.get_python_api(builder)
    result = cgutils.alloca_once_value(builder, context.get_constant_null(kind))
    is_sound = cgutils.alloca_once_value(builder, cgutils.false_bit)
    state = python.gil_ensure()
    given = builder.inttoptr(_call_kernel(builder, *call), python.pyobj)
    with builder.if_then(cgutils.is_not_null(builder, given), likely=True):
        is_list = isinstance(kind, types.BaseTuple)
        plain = python.sequence_tuple(given) if is_list else given
        with builder.if_then(cgutils.is_not_null(builder, plain), likely=True):
            native = python.to_native_value(kind, plain)
            builder.store(native.value, result)
            builder.store(builder.not_(native.is_error), is_sound)
            if is_list:
                python.decref(plain)
    python.gil_release(state)
    _raise_unless(context, builder, builder.load(is_sound))
    return builder.load(result)


for _name, _actions in (("start", START), ("wait", WAIT), ("__call__", START | WAIT)):
    lower_builtin(f"BoundCall.{_name}", BoundCallType)(functools.partial(_use, _actions))


def _bound_fields(call: BoundCall) -> tuple[Any, ...]:
    _, out, dimensions = call._for_numba
    # Numba would write the lengths of further axes beyond the room that the type has for them.
    for array, ndim in dimensions:
        if array.ndim != ndim:
            refuse_changed_arrays(call)
    return id(call), load("bound.use_from_compiled").address, out


@unbox(BoundCallType)
def _unbox_call(kind: Any, call: Any, c: Any) -> Any:
    native = _unboxed(types.Tuple(kind.fields[:3]), call, c, _bound_fields)
    owner = cgutils.alloca_once_value(c.builder, c.context.get_constant_null(_OWNER))
    with c.builder.if_then(c.builder.not_(native.is_error), likely=True):
        nothing = c.context.get_constant_null(types.voidptr)
        c.builder.store(c.pyapi.nrt_meminfo_new_from_pyobject(nothing, call), owner)
    fields = [*cgutils.unpack_tuple(c.builder, native.value, 3), c.builder.load(owner)]
    return NativeValue(c.context.make_tuple(c.builder, kind.fields, fields), native.is_error)


@box(BoundCallType)
def _box_call(kind: Any, value: Any, c: Any) -> Any:
    call = c.builder.inttoptr(c.builder.extract_value(value, 0), c.pyapi.pyobj)
    c.pyapi.incref(call)
    c.context.nrt.decref(c.builder, kind, value)
    return call


def type_of_bound_call(call: BoundCall) -> Any:
    """A result that Numba has no type for, such as a tensor, is None there."""
    if not hasattr(call, "_for_numba"):
        is_list = isinstance(call._example, list | tuple)
        arrays = tuple(call._example) if is_list else (call._example,)
        shown = arrays if is_list else arrays[0]
        if not all(type(x) is np.ndarray and _is_known(x.dtype) for x in arrays):
            call._for_numba = BoundCallType(types.none, False), None, []
        else:
            makes_results = bool(call._makes_results)
            key = is_list, makes_results, *map(_type_key, arrays)
            if key not in _bound_types:
                _bound_types[key] = BoundCallType(numba.typeof(shown), makes_results)
            dimensions = [] if makes_results else [(array, array.ndim) for array in arrays]
            call._for_numba = _bound_types[key], None if makes_results else shown, dimensions
    return call._for_numba[0]


_bound_types: dict[Any, Any] = {}


@functools.cache
def _is_known(dtype: np.dtype[Any]) -> bool:
    try:
        return dtype != np.float16 and bool(numba.from_dtype(dtype))
    except (errors.NumbaError, NotImplementedError, ValueError):
        return False


# Groups


class GroupType(types.Type):
    """Natively, a tuple of the addresses of its `_NumberCalls` and of a kernel."""

    fields = types.UniTuple(types.int64, 2)


GROUP = GroupType("mpicoll group")
register_model(GroupType)(_model_of_fields)


class _NumberCalls(dict[str, BoundCall]):
    """Those of one group, by their op, dtype and tag."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group

    def __missing__(self, text: str) -> BoundCall:
        op, dtype, tag = text.split(" ", 2)
        cell = np.zeros((), dtype)
        call = bind(all_reduce, cell, op, self._group, tag, out=cell)  # type: ignore[arg-type]
        call._has_out = False  # nobody else reads the cell, so dropping it need not wait
        return self.setdefault(text, call)


_number_calls = functools.cache(_NumberCalls)


def _group_fields(group: Any) -> tuple[int, int]:
    calls = _number_calls(resolve_group("all_reduce", group))
    return id(calls), load("bound.reduce_number").address


@unbox(GroupType)
def _unbox_group(kind: Any, group: Any, c: Any) -> Any:
    return _unboxed(kind.fields, group, c, _group_fields)


@intrinsic(prefer_literal=True)
def _reduce_number(typing_context: Any, number: Any, text: Any, group: Any) -> Any:
    kind = types.unliteral(number)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        calls, kernel = cgutils.unpack_tuple(builder, arguments[2], 2)
        cell = cgutils.alloca_once(builder, context.get_data_type(kind))
        context.pack_value(builder, kind, arguments[0], cell)
        key = context.insert_const_string(builder.module, text.literal_value)
        addresses = [builder.ptrtoint(pointer, _WORD) for pointer in (key, cell)]
        _raise_unless(context, builder, _call_kernel(builder, kernel, calls, *addresses))
        return context.unpack_value(builder, kind, cell)

    return (kind(kind, text, group), emit) if isinstance(text, types.StringLiteral) else None


@overload(all_reduce, prefer_literal=True)
def _all_reduce(self, reduceOp, group, tag=""):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    """Numba wants the same signature here as in the lambda, annotations included."""
    tag = getattr(tag, "literal_value", getattr(tag, "value", tag))
    if not isinstance(self, types.Number | types.Boolean):
        raise errors.TypingError(
            f"all_reduce: in compiled code it takes a number, not {self}; "
            "use bind for an array, and x[()] or float(x) for a 0-d one"
        )
    if group != GROUP:
        raise errors.TypingError(
            f"all_reduce: in compiled code group must be a ProcessGroup or a mesh, not {group}; "
            "for one dimension, pass mesh.get_group(dim)"
        )
    if not isinstance(reduceOp, types.StringLiteral) or not isinstance(tag, str):
        raise errors.TypingError(
            "all_reduce: in compiled code reduceOp and tag must be literal strings"
        )
    dtype = as_dtype(types.unliteral(self))
    try:
        check_reducible(
            "all_reduce", op := resolve_op("all_reduce", reduceOp.literal_value)._name, dtype
        )
    except (TypeError, ValueError) as error:
        raise errors.TypingError(str(error)) from None
    if op == "sum" and dtype.kind == "b":  # It counts, as `True + True` does in compiled code too.
        text = f"sum int64 {tag}"
        return lambda self, reduceOp, group, tag="": _reduce_number(np.int64(self), text, group)
    text = f"{op} {dtype} {tag}"
    return lambda self, reduceOp, group, tag="": _reduce_number(self, text, group)


# As a global, a bound call or a group is kept for good, and its function is not cached.


def _constant_words(context: Any, builder: Any, addresses: Sequence[int]) -> list[Any]:
    pointers = [context.add_dynamic_addr(builder, address, "mpicoll") for address in addresses]
    return [builder.ptrtoint(pointer, _WORD) for pointer in pointers]


@lower_constant(BoundCallType)
def _constant_call(context: Any, builder: Any, kind: Any, call: BoundCall) -> Any:
    *addresses, out = _bound_fields(capi.keep_forever(call))
    if out is not None:
        raise errors.TypingError(
            "pass a bound call as an argument, since Numba would freeze a global's arrays"
        )
    rest = context.get_dummy_value(), context.get_constant_null(_OWNER)
    words = _constant_words(context, builder, addresses)
    return context.make_tuple(builder, kind.fields, [*words, *rest])


@lower_constant(GroupType)
def _constant_group(context: Any, builder: Any, kind: Any, group: Any) -> Any:
    words = _constant_words(context, builder, _group_fields(capi.keep_forever(group)))
    return context.make_tuple(builder, kind.fields, words)


def type_of_group(group: Any) -> Any:
    return GROUP


# Parallel loops


def _refuse_collectives_in_parallel_loops() -> None:
    """Numba loses the errors of a `prange` loop, and its threads call in no agreed order.

    It has no hook for this. Its code of the loop's body includes that of every function which the
    body calls, so the mark is found however deep the collective lies.
    """
    call_body = parfor_lowering.call_parallel_gufunc

    @functools.wraps(call_body)
    def check_and_call(lowerer: Any, body: Any, *arguments: Any, **options: Any) -> Any:
        if _MARK in body.library.get_llvm_str():
            raise errors.TypingError(
                "a bound call or all_reduce cannot be used inside a prange loop, where Numba would "
                "lose its errors; make it before or after the loop. To overlap the two, put "
                "call.start() before the loop and call.wait() after it"
            )
        return call_body(lowerer, body, *arguments, **options)

    parfor_lowering.call_parallel_gufunc = check_and_call


_refuse_collectives_in_parallel_loops()
