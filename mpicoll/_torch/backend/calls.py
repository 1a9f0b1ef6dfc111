"""The torch.distributed backend "mpicoll": PyTorch's in-place calls, on mpicoll's collectives."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mpicoll._calls import entry
from mpicoll._calls.batch import outside_batch
from mpicoll._calls.collective import Collective
from mpicoll._calls.reduce_op import ReduceOp, resolve_op
from mpicoll._collectives.all_gather import ALL_GATHER
from mpicoll._collectives.all_reduce import ALL_REDUCE
from mpicoll._collectives.all_to_all_single import ALL_TO_ALL_SINGLE
from mpicoll._collectives.barrier import BARRIER
from mpicoll._collectives.broadcast import BROADCAST
from mpicoll._collectives.gather import GATHER
from mpicoll._collectives.reduce import REDUCE
from mpicoll._collectives.reduce_scatter import REDUCE_SCATTER
from mpicoll._collectives.scatter import SCATTER
from mpicoll._config import Config, default_config
from mpicoll._groups.process_group import ProcessGroup, end
from mpicoll._process import closing
from mpicoll._torch import private
from mpicoll._torch.backend import sparse
from mpicoll._torch.backend.messages import Mailbox, Message
from mpicoll._torch.backend.work import Backlog, Work, copy_into, on_stream_of_call
from mpicoll._torch.tensors.call import Call, Part, before_call
from mpicoll._torch.tensors.conversions import convert_op
from mpicoll._torch.tensors.memory import finished, is_literal, to_numpy, with_values
from mpicoll._tuning import STREAMING_BYTES

NAME = "mpicoll"
_TAG = "torch.distributed"
#: These capture the whole input before they write any of the output.
_WORK_IN_PLACE = (ALL_REDUCE, BROADCAST)
_NOTHING = np.empty(0, np.uint8)


class _OlderBase:
    """What PyTorch's Python code asks of a backend, where its own class cannot be derived from."""

    supports_coalescing = supports_splitting = False
    supports_shrinking = supports_time_estimate = False

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.name = lambda: rank, lambda: size, lambda: NAME


@private.with_private_names
class Backend(private.backend_base() or _OlderBase):  # type: ignore[misc]
    """PyTorch calls these methods, by these names, from Python and from C++.

    Python's callers may pass a tensor for a list of one, and a root or an op for `opts`.
    """

    def __init__(self, group: ProcessGroup, timeout: timedelta) -> None:
        self._rank, self._size = group.rank(), group.size()
        super().__init__(self._rank, self._size)
        self.group, self.backlog, self._mailbox = group, Backlog(), Mailbox(group)
        before_call[group] = self.backlog.settle
        # With PyTorch's default, mpicoll's own holds: a long wait then warns after a minute.
        self.config: Config | None = None
        if timeout != dist.default_pg_timeout:
            self.set_timeout(timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self.config = _with_timeout(timeout)

    def getBackendName(self) -> str:
        return NAME

    def sequence_number(self) -> int:
        return self.backlog.started

    def shutdown(self) -> None:
        self.backlog.settle()
        if before_call.pop(self.group, None):  # PyTorch may call this twice
            end(self.group, "it has been destroyed")
            closing.retire(self.group._channel)

    # Reductions

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Work:
        tensor, own = _only(tensors), _op(opts if op is None else op)
        if tensor.is_sparse:
            self.backlog.settle()
            pending, write = sparse.start_sum(tensor, own._name, self.group, self.config)
            return Work(self.backlog, [tensor], pending, on_stream_of_call(tensor, write))
        return self._into(tensor, ALL_REDUCE, tensor, (own._name,), own)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        op = _op(opts)
        return self._each_into(tensors, ALL_REDUCE, tensors, (op._name,), op)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensor, root = _only(tensors), _root(opts)
        own = _op(op if isinstance(opts, int) else opts)
        output = tensor if root == self._rank else tensor.new_empty(0)
        return self._into(output, REDUCE, tensor, (own._name, root), own)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        op, flat = _op(opts), [tensor.reshape(-1) for tensor in tensors]
        return self._each_into(outputs, REDUCE_SCATTER, flat, (op._name, 0, None), op)

    def reduce_scatter(self, outputs: Any, tensors: list[Any], opts: Any = None) -> Work:
        output, pieces, op = _only(outputs), _pieces(tensors), _op(opts)
        arguments = (op._name, 0, _sizes(pieces))
        return self._into(output, REDUCE_SCATTER, _joined(pieces), arguments, op)

    # Data movement. Lists of tensors travel flattened and joined, so their shapes may differ.

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors)
        return self._into(tensor, BROADCAST, tensor, (_root(opts),))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._into(output, ALL_GATHER, tensor, (0, None))

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        return self._each_into(outputs, ALL_GATHER, tensors, (0, None))

    def allgather(self, outputs: list[Any], tensors: Any, opts: Any = None) -> Work:
        pieces, flat = _pieces(outputs), _only(tensors).reshape(-1)
        if _sizes(pieces)[self._rank :][:1] != (len(flat),) or len(pieces) != self._size:
            raise ValueError(
                f"all_gather: tensor_list has tensors of {list(_sizes(pieces))} elements, but must "
                f"have {self._size} tensors, and this rank's must have the input's {len(flat)}"
            )
        return self._copying([pieces], ALL_GATHER, [flat], (0, _sizes(pieces)))

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        """`outputs[rank][i]` gets that rank's `tensors[i]`."""
        call, shapes = "all_gather_coalesced", [tensor.shape for tensor in tensors]
        if len(outputs) != self._size or any([x.shape for x in own] != shapes for own in outputs):
            raise ValueError(
                f"{call}: output_tensor_lists must have a list for each of the {self._size} ranks, "
                f"of tensors with the inputs' shapes, {list(map(tuple, shapes))}"
            )
        return self._copying(list(zip(*outputs, strict=True)), ALL_GATHER, tensors, (0, None))

    def gather(self, outputs: list[Any], tensors: Any, opts: Any = None) -> Work:
        arguments = (0, _root(opts), None)
        return self._copying([_pieces(outputs)], GATHER, [_only(tensors)], arguments)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        root = _root(opts)
        output = output if root == self._rank else tensor.new_empty(0)
        return self._into(output, GATHER, tensor, (0, root, None))

    def scatter(self, outputs: Any, tensors: list[Any], opts: Any = None) -> Work:
        output, pieces, size = _only(outputs), _pieces(tensors), self._size
        if not pieces:
            whole = output.new_empty(()).expand(size * output.numel())
        elif _sizes(pieces) == (output.numel(),) * size:
            whole = _joined(pieces)
        else:
            raise ValueError(
                f"scatter: scatter_list has tensors of {list(_sizes(pieces))} elements, "
                f"but must have {size} tensors of {output.numel()}, as the output has"
            )
        return self._into(output, SCATTER, whole, (0, _root(opts), None))

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_sizes: list[int],
        input_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        def listed(sizes: list[int], of: Tensor) -> tuple[int, ...]:
            return tuple(sizes) or (len(of) // self._size,) * self._size

        arguments = listed(output_sizes, output), listed(input_sizes, tensor)
        if not output_sizes and not input_sizes:
            return self._into(output, ALL_TO_ALL_SINGLE, tensor, (None, None))
        return self._into(output, ALL_TO_ALL_SINGLE, tensor, arguments)

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        arguments = _sizes(outputs), _sizes(tensors)
        return self._copying([outputs], ALL_TO_ALL_SINGLE, [_joined(tensors)], arguments)

    def barrier(self, opts: Any = None, *, timeout: timedelta | None = None) -> Work:
        limit = timeout or getattr(opts, "timeout", opts)
        config = _with_timeout(limit) if limit and limit > timedelta(0) else self.config
        self.backlog.settle()
        earlier = list(self.backlog.unfinished)
        started = entry.start_into(BARRIER, _NOTHING, (_NOTHING,), self.group, _TAG, config)
        work = Work(self.backlog, [], (started,))
        work.include(earlier)  # as on gloo, where programs rely on it
        return work

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        seconds = getattr(opts, "timeout", opts).total_seconds()
        self._mailbox.monitored_barrier(seconds, wait_all_ranks, self.config)
        self.backlog.finish()

    # Between two ranks

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Message:
        return self._mailbox.send(_only(tensors), dst, tag, self.config)

    def recv(self, tensors: list[Tensor], src: int, tag: int) -> Message:
        return self._mailbox.receive(_only(tensors), src, tag, self.config)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Message:
        return self._mailbox.receive(_only(tensors), None, tag, self.config)

    # How the results reach the caller's tensors

    def _into(
        self,
        output: Tensor,
        collective: Collective,
        tensor: Tensor,
        arguments: tuple[Any, ...],
        op: ReduceOp | None = None,
    ) -> Work:
        """The transport writes straight into `output`, where its layout allows."""
        call = collective.name
        is_plain = output.is_cpu and tensor.is_cpu and (op is None or op._factor is None)
        if is_plain and is_literal(output):
            target = array = to_numpy(call, tensor)
            if output is not tensor or collective not in _WORK_IN_PLACE:
                self._check(call, [output], Part(collective, arguments, array.shape, tensor.dtype))
                target = to_numpy(call, output)
                is_plain = not np.may_share_memory(target, array)
            if is_plain and target.flags.c_contiguous:
                self.backlog.settle()
                call_on = self.group, _TAG, self.config, *arguments
                if target is array and collective is ALL_REDUCE and array.nbytes >= STREAMING_BYTES:
                    return Work(self.backlog, [output], _reducing_in_place(array, call_on))
                started = entry.start_into(collective, array, (target,), *call_on)
                return Work(self.backlog, [output], (started,))
        elif output.is_cuda and output.device == tensor.device and _is_dense(output):
            part = Part(collective, arguments, tuple(tensor.shape), tensor.dtype)
            self._check(call, [output], part)
            target = output.detach().view(part.result_shape(self._rank, self._size))
            with outside_batch():
                ((_, source),) = self._call(call, [part]).start([tensor], _factor(op), [target])
            return Work(self.backlog, [output], (source,))
        return self._copying([[output]], collective, [tensor], arguments, op)

    def _each_into(
        self,
        outputs: list[Tensor],
        collective: Collective,
        tensors: list[Tensor],
        arguments: tuple[Any, ...],
        op: ReduceOp | None = None,
    ) -> Work:
        if len(tensors) == len(outputs) == 1:
            return self._into(outputs[0], collective, tensors[0], arguments, op)
        return self._copying([[output] for output in outputs], collective, tensors, arguments, op)

    def _copying(
        self,
        outputs: Sequence[Sequence[Tensor]],
        collective: Collective,
        tensors: list[Tensor],
        arguments: tuple[Any, ...],
        op: ReduceOp | None = None,
    ) -> Work:
        """The result for `tensors[i]` is cut into the pieces `outputs[i]` once it has come."""
        call = collective.name + "_coalesced" * (len(tensors) != 1)
        if not tensors or len(outputs) != len(tensors):
            raise ValueError(
                f"{call}: there are {len(tensors)} inputs and {len(outputs)} outputs; "
                "pass one or more inputs, and an output for each"
            )
        parts = [Part(collective, arguments, tuple(x.shape), x.dtype) for x in tensors]
        targets = [[_with_storage(call, x) for x in pieces] for pieces in outputs]
        for part, pieces in zip(parts, targets, strict=True):
            self._check(call, pieces, part)
        with outside_batch():
            started = self._call(call, parts).start(tensors, _factor(op))
        sources = [
            source
            for (result, _), pieces in zip(started, targets, strict=True)
            for source in (result.view(-1).split(_sizes(pieces)) if pieces else ())
        ]
        results = list(itertools.chain(*targets))

        def copy_all() -> None:
            for pair in zip(results, sources, strict=True):
                copy_into(*pair)

        deliver = on_stream_of_call(tensors[0], copy_all)
        return Work(self.backlog, results, [source for _, source in started], deliver)

    def _call(self, name: str, parts: list[Part]) -> Call:
        return Call(name, self.group, _TAG, self.config, tuple(parts))

    def _check(self, call: str, outputs: Sequence[Tensor], part: Part) -> None:
        shape = part.result_shape(self._rank, self._size)
        if sum(_sizes(outputs)) != math.prod(shape) or any(x.dtype != part.dtype for x in outputs):
            given = "; ".join(f"shape={tuple(x.shape)}, dtype={x.dtype}" for x in outputs)
            raise ValueError(
                f"{call}: the output ({given}) must have the dtype and the number of elements "
                f"of the result (shape={shape}, dtype={part.dtype})"
            )


def _reducing_in_place(array: np.ndarray, call_on: tuple[Any, ...]) -> list[Any]:
    """Unlike `start_into`, `out` tells the plan that this rank's share is already in place."""
    with outside_batch():
        result = entry.launch(ALL_REDUCE, array, array, *call_on)
    pending, result._pending = result._pending, None  # or dropping the result would wait
    return [pending] if pending else []


def _with_storage(call: str, output: Tensor) -> Tensor:
    with_values(call, output := finished(call, output))
    return output


def _is_dense(output: Tensor) -> bool:
    return output.is_contiguous() and is_literal(output)


def _factor(op: ReduceOp | None) -> Any:
    return None if op is None else op._factor


def _with_timeout(timeout: timedelta) -> Config:
    return dataclasses.replace(default_config(), timeout=timeout.total_seconds())


def _op(opts: Any) -> ReduceOp:
    if opts is None:
        return ReduceOp.SUM
    given = getattr(opts, "reduceOp", opts)
    return convert_op(given) or resolve_op(_TAG, given)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _only(tensors: Any) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"{_TAG}: the list has {len(tensors)} tensors; pass one for each call")
    return tensors[0]


def _pieces(lists: list[Any]) -> list[Tensor]:
    """A tensor for each rank, which PyTorch wraps in a further list."""
    return list(lists[0]) if len(lists) == 1 and isinstance(lists[0], list | tuple) else lists


def _sizes(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([tensor.numel() for tensor in tensors])


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
