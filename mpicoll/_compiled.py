"""What `numba.njit` code can do with bound calls, groups and lazy results.

Importing this teaches Numba. The addresses of kernels come in with the arguments, so that
compiled code holds none and may be cached.
"""

from __future__ import annotations

import functools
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
    intrinsic,
    models,
    overload,
    register_model,
    unbox,
)
from numba.np.numpy_support import as_dtype

from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls.bound import BoundCall
from mpicoll._calls.reduce_op import check_reducible, resolve_op
from mpicoll._collectives.all_reduce import all_reduce
from mpicoll._collectives.bind import bind
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import resolve_group
from mpicoll._native import capi
from mpicoll._native.layout import START, WAIT
from mpicoll._native.loader import load

_WORD = ir.IntType(64)


def _call_kernel(context: Any, builder: Any, address: Any, *arguments: Any) -> None:
    """One that gives 0 has set a Python exception, which is passed on."""
    kernel = builder.inttoptr(
        address, ir.FunctionType(_WORD, [_WORD] * len(arguments)).as_pointer()
    )
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.call(kernel, arguments))):
        context.call_conv.return_exc(builder)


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
    flags = array.flags
    key = (
        array.dtype,
        array.ndim,
        flags.c_contiguous,
        flags.f_contiguous,
        flags.writeable,
        flags.aligned,
    )
    if key not in _lazy_types:
        _lazy_types[key] = LazyArrayType(numba.typeof(np.asarray(array)))
    return _lazy_types[key]


_lazy_types: dict[Any, Any] = {}


# Bound calls


class BoundCallType(types.Callable):
    """Natively, a tuple of the object's address, a kernel's, and the result."""

    def __init__(self, result: Any) -> None:
        self.result, self.fields = result, types.Tuple((types.int64, types.int64, result))
        super().__init__(f"BoundCall({result})")

    def get_call_type(self, context: Any, arguments: Any, options: Any) -> Any:
        if arguments or options:
            raise errors.TypingError("a bound call takes no arguments; write to its arrays")
        return templates.signature(self.result, recvr=self)

    def get_call_signatures(self) -> Any:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return "BoundCall.__call__"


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
    address, kernel, result = cgutils.unpack_tuple(builder, arguments[0], 3)
    _call_kernel(context, builder, kernel, address, _WORD(actions))
    if actions & WAIT:
        return impl_ret_borrowed(context, builder, signature.return_type, result)
    return context.get_dummy_value()


for _name, _actions in (("start", START), ("wait", WAIT), ("__call__", START | WAIT)):
    lower_builtin(f"BoundCall.{_name}", BoundCallType)(functools.partial(_use, _actions))


def _bound_fields(call: BoundCall) -> tuple[Any, ...]:
    return id(call), load("bound.use_from_compiled").address, call._for_numba[1]


def type_of_bound_call(call: BoundCall) -> Any:
    """A result that Numba has no type for, such as a tensor, is None there."""
    if not hasattr(call, "_for_numba"):
        result = call._result
        is_list = isinstance(result, list | tuple)
        arrays = tuple(result) if is_list else (result,)
        if not all(type(x) is np.ndarray and _is_known(x.dtype) for x in arrays):
            is_list, arrays = False, (None,)
        shown = arrays if is_list else arrays[0]
        call._for_numba = BoundCallType(numba.typeof(shown)), shown
    return call._for_numba[0]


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


class _NumberCalls(dict[str, BoundCall]):
    """Those of one group, by their op, dtype and tag."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group

    def __missing__(self, text: str) -> BoundCall:
        op, dtype, tag = text.split(" ", 2)
        cell = np.zeros((), dtype)
        self[text] = call = bind(all_reduce, cell, op, self._group, tag, out=cell)
        call._has_out = False  # nobody else reads the cell, so dropping it need not wait
        return call


_number_calls = functools.cache(_NumberCalls)


def _group_fields(group: Any) -> tuple[int, int]:
    calls = _number_calls(resolve_group("all_reduce", group))
    return id(calls), load("bound.reduce_number").address


@intrinsic(prefer_literal=True)
def _reduce_number(typing_context: Any, number: Any, text: Any, group: Any) -> Any:
    kind = types.unliteral(number)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        calls, kernel = cgutils.unpack_tuple(builder, arguments[2], 2)
        cell = cgutils.alloca_once(builder, context.get_data_type(kind))
        context.pack_value(builder, kind, arguments[0], cell)
        key = context.insert_const_string(builder.module, text.literal_value)
        _call_kernel(
            context, builder, kernel, calls, *(builder.ptrtoint(x, _WORD) for x in (key, cell))
        )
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
    text = f"{op} {dtype} {tag}"
    return lambda self, reduceOp, group, tag="": _reduce_number(self, text, group)


# Both are tuples natively. As a global, either is kept for good and its function is not cached.


def _add_model(owner: Any, fields_of: Any) -> None:
    register_model(owner)(lambda manager, kind: manager.lookup(kind.fields))
    unbox(owner)(lambda kind, value, c: _unboxed(kind.fields, value, c, fields_of))

    @lower_constant(owner)
    def constant(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        first, second, *result = fields_of(capi.keep_forever(value))
        if result and result[0] is not None:
            raise errors.TypingError(
                "pass a bound call as an argument, since Numba would freeze a global's arrays"
            )
        words = [
            builder.ptrtoint(context.add_dynamic_addr(builder, x, "mpicoll"), _WORD)
            for x in (first, second)
        ]
        return context.make_tuple(
            builder, kind.fields, [*words, *[context.get_dummy_value()] * len(result)]
        )


_add_model(BoundCallType, _bound_fields)
_add_model(GroupType, _group_fields)


def type_of_group(group: Any) -> Any:
    return GROUP
