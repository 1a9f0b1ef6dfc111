"""The torch.distributed backend "mpicoll": PyTorch's in-place calls, on mpicoll's collectives."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mpicoll._calls import entry
from mpicoll._calls.batch import outside_batch
from mpicoll._calls.collective import NEW_OUTPUTS, Collective, Part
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
from mpicoll._engine.operation import Operation
from mpicoll._engine.plan import Into
from mpicoll._groups.process_group import WORLD, ProcessGroup, Ranks, new_group, rank_text
from mpicoll._model.pattern import Spec
from mpicoll.torch._memory import NUMPY_DTYPES, finished, from_numpy, is_literal, to_numpy
from mpicoll.torch._messages import Mailbox, Message
from mpicoll.torch._rendezvous import check_world
from mpicoll.torch._work import Backlog, Work, backlogs

NAME = "mpicoll"
_TAG = "torch.distributed"
#: These capture the whole input before they write any of the output.
_WORK_IN_PLACE = (ALL_REDUCE, BROADCAST)

_groups_made: collections.Counter[Ranks] = collections.Counter()


class Backend(dist.ProcessGroup):
    """PyTorch calls these methods, by these names, from Python and from C++."""

    def __init__(self, torch_name: str, group: ProcessGroup, timeout: timedelta) -> None:
        super().__init__(group.rank(), group.size())
        self._name, self._description, self.collectives = torch_name, "", group
        self._backlog, self._mailbox = backlogs.setdefault(group, Backlog()), Mailbox.of(group)
        # With PyTorch's default, mpicoll's own holds: a long wait then warns after a minute.
        self._config: Config | None = None
        if timeout != dist.default_pg_timeout:
            self.set_timeout(timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._config = dataclasses.replace(default_config(), timeout=timeout.total_seconds())

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        self._backlog.settle()

    def __repr__(self) -> str:
        return f"<{NAME} process group {self._name!r}: rank {self.rank()} of {self.size()}>"

    # Reductions

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        (tensor,) = _listed(tensors)
        op = _op(opts)
        return self._into(tensor, ALL_REDUCE, tensor, (op._name,), op)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        op = _op(opts)
        return self._each_into(tensors, ALL_REDUCE, tensors, (op._name,), op)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        (tensor,), op, root = tensors, _op(opts), opts.rootRank
        output = tensor if root == self.rank() else tensor.new_empty(0)
        return self._into(output, REDUCE, tensor, (op._name, root), op)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        op, collective = _op(opts), REDUCE_SCATTER
        flat = [tensor.reshape(-1) for tensor in tensors]
        return self._each_into(outputs, collective, flat, (op._name, 0, None), op)

    def reduce_scatter(
        self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None
    ) -> Work:
        (output,), (pieces,), op = outputs, tensors, _op(opts)
        collective, arguments = REDUCE_SCATTER, (0, _sizes(pieces))
        return self._into(output, collective, _joined(pieces), (op._name, *arguments), op)

    # Data movement. Lists of tensors travel flattened and joined, so their shapes may differ.

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        (tensor,) = _listed(tensors)
        root = getattr(opts, "rootRank", opts or 0)
        return self._into(tensor, BROADCAST, tensor, (root,))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._into(output, ALL_GATHER, tensor, (0, None))

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        return self._each_into(outputs, ALL_GATHER, tensors, (0, None))

    def allgather(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        (pieces,), (tensor,) = outputs, tensors
        arguments = (0, _sizes(pieces))
        return self._cut_into(pieces, ALL_GATHER, tensor, arguments)

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        (tensor,), pieces = tensors, outputs[0] if outputs else []
        return self._cut_into(pieces, GATHER, tensor, (0, opts.rootRank, None))

    def scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:
        (output,), size = outputs, self.size()
        if not tensors:
            whole = output.new_empty(()).expand(size * output.numel())
        elif _sizes(tensors[0]) == (output.numel(),) * size:
            whole = _joined(tensors[0])
        else:
            raise ValueError(
                f"scatter: scatter_list has tensors of {list(_sizes(tensors[0]))} elements, "
                f"but must have {size} tensors of {output.numel()}, as the output has"
            )
        return self._into(output, SCATTER, whole, (0, opts.rootRank, None))

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_sizes: list[int],
        input_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        def listed(sizes: list[int], of: Tensor) -> tuple[int, ...]:
            return tuple(sizes) or (len(of) // self.size(),) * self.size()

        arguments = listed(output_sizes, output), listed(input_sizes, tensor)
        if not output_sizes and not input_sizes:
            return self._into(output, ALL_TO_ALL_SINGLE, tensor, (None, None))
        return self._into(output, ALL_TO_ALL_SINGLE, tensor, arguments)

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        collective, arguments = ALL_TO_ALL_SINGLE, (outputs, tensors)
        return self._cut_into(outputs, collective, _joined(tensors), tuple(map(_sizes, arguments)))

    def barrier(self, opts: Any = None) -> Work:
        nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
        config = self._config
        if opts is not None and opts.timeout > timedelta(0):
            config = dataclasses.replace(default_config(), timeout=opts.timeout.total_seconds())
        earlier = list(self._backlog.unfinished)
        work = self._into(nothing, BARRIER, nothing, (), config=config)
        work.include(earlier)  # as on gloo, where programs rely on it
        return work

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    # Between two ranks

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Message:
        return self._mailbox.send(tensors[0], dst, tag, self._config)

    def recv(self, tensors: list[Tensor], src: int, tag: int) -> Message:
        return self._mailbox.receive(tensors[0], src, tag, self._config)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Message:
        return self._mailbox.receive(tensors[0], None, tag, self._config)

    # How the results reach the caller's tensors

    def _into(
        self,
        output: Tensor,
        collective: Collective,
        tensor: Tensor,
        arguments: tuple[Any, ...],
        op: ReduceOp | None = None,
        config: Config | None = None,
    ) -> Work:
        """The transport writes straight into `output`, where its layout allows."""
        call, config = collective.name, config or self._config
        array = to_numpy(call, tensor)
        call_on = functools.partial(self._launch, Part(collective, arguments), array, op, config)
        output = finished(call, output)
        if output is tensor and collective in _WORK_IN_PLACE:
            target, operation, is_safe = array, None, True
        else:
            operation = _check_outputs(call, [output], call_on(NEW_OUTPUTS))
            target = to_numpy(call, output)
            is_safe = not np.may_share_memory(target, array)
        if is_safe and target.flags.c_contiguous and is_literal(output):
            return Work(self._backlog, [output], (call_on(Into((target,))),))
        operation = operation or call_on(NEW_OUTPUTS)
        copies = [(output, from_numpy(operation.outputs[0]).view(output.shape))]
        return Work(self._backlog, [output], (operation.launch(),), copies)

    def _cut_into(
        self,
        pieces: list[Tensor],
        collective: Collective,
        tensor: Tensor,
        arguments: tuple[Any, ...],
    ) -> Work:
        call, part = collective.name, Part(collective, arguments)
        array = to_numpy(call, tensor).reshape(-1)
        operation = _check_outputs(
            call, pieces, self._launch(part, array, None, self._config, NEW_OUTPUTS)
        )
        (whole,) = operation.outputs
        sources = from_numpy(whole).split(_sizes(pieces)) if pieces else ()
        copies = [(to, source.view(to.shape)) for to, source in zip(pieces, sources, strict=True)]
        return Work(self._backlog, pieces, (operation.launch(),), copies)

    def _each_into(
        self,
        outputs: list[Tensor],
        collective: Collective,
        tensors: list[Tensor],
        arguments: tuple[Any, ...],
        op: ReduceOp | None = None,
    ) -> Work:
        if len(tensors) == 1:
            return self._into(outputs[0], collective, tensors[0], arguments, op)
        call = f"{collective.name}_coalesced"
        part, arrays = Part(collective, arguments), [to_numpy(call, x) for x in tensors]
        for array, output in zip(arrays, outputs, strict=True):
            _check_outputs(call, [output], self._launch(part, array, op, self._config, NEW_OUTPUTS))
        options = _premultiplier(call, op), self.collectives, _TAG, self._config
        with outside_batch():
            results = entry.launch_parts(call, [part] * len(arrays), arrays, *options)
        copies = [
            (output, from_numpy(result._array).view(output.shape))
            for output, result in zip(outputs, results, strict=True)
        ]
        return Work(self._backlog, outputs, [result._pending for result in results], copies)

    def _launch(
        self,
        part: Part,
        array: np.ndarray,
        op: ReduceOp | None,
        config: Config | None,
        outputs: Any,
    ) -> Operation:
        self._backlog.settle()
        collective, arguments = part[:2]
        if premultiplier := _premultiplier(collective.name, op):
            arguments = (premultiplier, *arguments[1:])
        return entry.launch(collective, array, outputs, self.collectives, _TAG, config, *arguments)


def _check_outputs(call: str, outputs: Sequence[Tensor], operation: Operation) -> Operation:
    result = Spec(operation.outputs[0].shape, operation.outputs[0].dtype)
    dtypes = {NUMPY_DTYPES[finished(call, output).dtype] for output in outputs}
    nbytes = sum([output.nbytes for output in outputs])
    if not dtypes <= {result.dtype} or nbytes != result.nbytes:
        given = "; ".join(f"shape={tuple(x.shape)}, dtype={x.dtype}" for x in outputs)
        raise ValueError(
            f"{call}: the output ({given}) must have the dtype and the number of elements "
            f"of the result ({result})"
        )
    return operation


def _op(opts: Any) -> ReduceOp:
    return ReduceOp.SUM if opts is None else resolve_op(_TAG, getattr(opts, "reduceOp", opts))


def _premultiplier(call: str, op: ReduceOp | None) -> ReduceOp | None:
    if op is None or op._factor is None:
        return None
    return ReduceOp.PREMUL_SUM(to_numpy(call, op._factor)) if torch.is_tensor(op._factor) else op


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _sizes(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([tensor.numel() for tensor in tensors])


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _create(options: Any, _: object) -> Backend:
    """Only the members of a new group get here."""
    ranks = tuple(options.global_ranks_in_group)
    if ranks:
        check_world("new_group", dist.get_rank(), dist.get_world_size())
    else:
        check_world("init_process_group", options.group_rank, options.group_size)
        ranks = tuple(range(WORLD.size()))
        _groups_made.clear()  # all earlier groups are destroyed, so their communicators are free
    # Each has a communicator of its own, since threads may share them out. PyTorch's name for
    # it can differ between the members, when they alone make it.
    _groups_made[ranks] += 1
    group = new_group(ranks, f"torch[{rank_text(ranks)}]#{_groups_made[ranks]}")
    return Backend(options.group_id, group, options.timeout)


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
