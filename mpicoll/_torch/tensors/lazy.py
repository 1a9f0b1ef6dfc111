"""The lazy result of a collective on tensors."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any, Protocol

import torch

from mpicoll._calls.batch import current_scope
from mpicoll._torch import private
from mpicoll._torch.private import make_wrapper, refuse_data_pointer

_aten = torch.ops.aten
_ALIAS = _aten.alias.default
_CPU = torch.device("cpu")


class Source(Protocol):
    """What fills a tensor."""

    def wait(self, timeout: float | None = None, /) -> object: ...
    def is_completed(self) -> bool: ...


Started = tuple[torch.Tensor, Source]


class LazyTensor(private.TheirLazyTensor):
    """A tensor that a collective is still filling. Whatever needs its values waits for them.

    It derives from PyTorch's own lazy result, which torch.compile knows to await on entry.
    """

    __slots__ = ["_buffer", "_source"]
    __torch_function__ = private.no_torch_function

    _buffer: torch.Tensor
    _source: Source | None  # None once it has been awaited

    @staticmethod
    def __new__(cls: Any, buffer: torch.Tensor, source: Source | None) -> Any:
        self: Any = make_wrapper(
            cls,
            buffer.shape,
            buffer.stride(),
            buffer.storage_offset(),
            None,
            buffer.dtype,
            torch.strided,
            buffer.device,
        )
        refuse_data_pointer(self)  # it is null, and would crash to_dlpack or an extension
        self._buffer, self._source = buffer, source
        return self

    def wait(self, timeout: float | None = None, stream: object = None) -> torch.Tensor:
        """The finished tensor, without a copy, and with its place in the autograd graph."""
        self._values(timeout)
        # An alias shares the version counter, by which autograd notices a change in place.
        return _ALIAS(self)

    def trigger_wait(self) -> torch.Tensor:
        return self.wait()

    def is_completed(self) -> bool:
        """Whether a wait would end at once. It advances the collective, and never blocks."""
        source = self._source
        return source is None or source.is_completed()

    def _values(self, timeout: float | None = None) -> torch.Tensor:
        if (source := self._source) is not None:
            source.wait(timeout)
            self._source = None
        return self._buffer

    @property
    def elem(self) -> torch.Tensor:
        """PyTorch reads this when it takes apart a tensor that holds this one, as DTensor does."""
        return self._values()

    @property
    def completed(self) -> bool:
        return self._source is None

    @staticmethod
    def __tensor_unflatten__(inner: Any, meta: Any, size: Any, stride: Any) -> LazyTensor:
        return LazyTensor(inner["elem"], None)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _ALIAS and args[0]._source is None and not _has_other_mode(args[0]):
            return args[0]._buffer.detach()  # the end of nearly every wait
        if _is_lazy_view(func) and isinstance(base := args[0], LazyTensor):
            source = base._source
            with _in_mode_of(base):
                views = func(base._buffer, *args[1:], **kwargs or {})
                # nn.Parameter insists that detach keeps the type.
                if source is None and func is not _aten.detach.default:
                    return views
                return private.map_only(torch.Tensor, lambda x: LazyTensor(x, source), views)
        if _reshapes_in_place(func):
            raise TypeError(
                f"{func.__name__} would change the shape of a lazy result in place; "
                "use the method without the underscore, or call wait_tensor first"
            )
        if kwargs:
            return func(*_awaited(args), **{name: _awaited(x) for name, x in kwargs.items()})
        return func(*_awaited(args))

    # These reach the memory without passing through the dispatcher.

    def numpy(self, *, force: bool = False) -> Any:
        return self.wait().numpy(force=force)

    def data_ptr(self) -> int:
        return self._values().data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return self.wait().__dlpack__(**options)

    def __format__(self, spec: str) -> str:
        return format(self.wait(), spec)

    def __str__(self) -> str:
        return str(self.wait())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.wait().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.wait(), memo)

    def __repr__(self) -> str:
        if self._source is None:
            return f"LazyTensor({self._buffer!r})"
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype}, not yet awaited)"

    def __dir__(self) -> list[str]:
        """A debugger reads whatever is listed, so the attributes that would wait are left out."""
        hidden = () if self._source is None else ("elem", "__cuda_array_interface__")
        return sorted({*super().__dir__()} - {*hidden})


def of_new_result(buffer: torch.Tensor, source: Source) -> LazyTensor:
    """For a whole tensor in C order on the CPU. It saves asking PyTorch for that layout."""
    shape, dtype = buffer.shape, buffer.dtype
    lazy: LazyTensor = make_wrapper(LazyTensor, shape, None, None, None, dtype, torch.strided, _CPU)
    refuse_data_pointer(lazy)
    lazy._buffer, lazy._source = buffer, source
    return lazy


class LazyOutTensor(LazyTensor):
    """A result in the caller's tensor."""

    __slots__: list[str] = []

    def wait(self, timeout: float | None = None, stream: object = None) -> torch.Tensor:
        return self._values(timeout)

    def __repr__(self) -> str:
        if self._source is not None:
            repr(self._source)  # showing a result with `out` completes it
            if current_scope() is None:
                self._values()
        return super().__repr__()


def _has_other_mode(base: torch.Tensor) -> bool:
    return base.is_inference() != torch.is_inference_mode_enabled()


def _in_mode_of(base: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """A view is an inference tensor just if its base is, whatever the current mode."""
    if _has_other_mode(base):
        return torch.inference_mode(base.is_inference())
    return contextlib.nullcontext()


def _refuse_data_assignment(tensor: torch.Tensor, new: torch.Tensor) -> bool:
    """`a.data = b` swaps storage, of which a lazy result has none: it would crash or be ignored."""
    if isinstance(tensor, LazyTensor) or isinstance(new, LazyTensor):
        raise TypeError(
            "`.data` cannot be assigned to or from a lazy result; call wait_tensor on it first"
        )
    return private.may_assign_data.decompose(tensor, new)


# Only tensor subclasses reach this dispatch key, and the assignment asks nothing else of them.
_overrides = torch.library.Library("aten", "IMPL")
_overrides.impl(private.may_assign_data, _refuse_data_assignment, "PythonTLSSnapshot")


def _awaited(value: Any) -> Any:
    if isinstance(value, LazyTensor):
        return value._values()
    return type(value)(map(_awaited, value)) if type(value) in (list, tuple) else value


@functools.cache
def _is_lazy_view(func: Any) -> bool:
    # A wrapper cannot carry the bit that marks a conjugated or negated view.
    return func not in (private.conjugate_view, private.negated_view) and private.is_view(func)


@functools.cache
def _reshapes_in_place(func: Any) -> bool:
    return torch.Tag.inplace_view in func.tags and func is not _aten.detach_.default
