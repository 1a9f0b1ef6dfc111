"""The torch.distributed backend "mpicoll": PyTorch's in-place calls, on mpicoll's collectives."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mpicoll._calls import launch, planning
from mpicoll._calls.batch import outside_batch
from mpicoll._calls.reduce_op import ReduceOp, resolve_op
from mpicoll._calls.request import Describe, Request, call_name, calling_frame
from mpicoll._collectives import from_root, gathers, reductions, transposes
from mpicoll._collectives.barrier import describe_barrier
from mpicoll._config import Config, default_config
from mpicoll._engine.plan import Plan
from mpicoll._groups.process_group import WORLD, ProcessGroup, Ranks, new_group, rank_text
from mpicoll.torch._memory import NUMPY_DTYPES, finished, from_numpy, is_literal, to_numpy
from mpicoll.torch._messages import Mailbox, Message
from mpicoll.torch._rendezvous import check_world
from mpicoll.torch._work import Backlog, Work, backlogs

NAME = "mpicoll"
_TAG = "torch.distributed"
#: These capture the whole input before they write any of the output.
_WORK_IN_PLACE = (reductions.describe_all_reduce, from_root.describe_broadcast)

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
        return self._into(tensor, reductions.describe_all_reduce, tensor, (op._name,), op)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        op = _op(opts)
        return self._each_into(tensors, reductions.describe_all_reduce, tensors, (op._name,), op)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        (tensor,), op, root = tensors, _op(opts), opts.rootRank
        output = tensor if root == self.rank() else tensor.new_empty(0)
        return self._into(output, reductions.describe_reduce, tensor, (op._name, root), op)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        op, describe = _op(opts), reductions.describe_reduce_scatter_single
        flat = [tensor.reshape(-1) for tensor in tensors]
        return self._each_into(outputs, describe, flat, (op._name, 0, None), op)

    def reduce_scatter(
        self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None
    ) -> Work:
        (output,), (pieces,), op = outputs, tensors, _op(opts)
        describe, arguments = reductions.describe_reduce_scatter_single, (0, _sizes(pieces))
        return self._into(output, describe, _joined(pieces), (op._name, *arguments), op)

    # Data movement. Lists of tensors travel flattened and joined, so their shapes may differ.

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        (tensor,) = _listed(tensors)
        root = getattr(opts, "rootRank", opts or 0)
        return self._into(tensor, from_root.describe_broadcast, tensor, (root,))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._into(output, gathers.describe_all_gather_single, tensor, (0, None))

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        return self._each_into(outputs, gathers.describe_all_gather_single, tensors, (0, None))

    def allgather(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        (pieces,), (tensor,) = outputs, tensors
        arguments = (0, _sizes(pieces))
        return self._cut_into(pieces, gathers.describe_all_gather_single, tensor, arguments)

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        (tensor,), pieces = tensors, outputs[0] if outputs else []
        return self._cut_into(pieces, gathers.describe_gather, tensor, (0, opts.rootRank, None))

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
        return self._into(output, from_root.describe_scatter, whole, (0, opts.rootRank, None))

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
            return self._into(output, transposes.describe_all_to_all_single, tensor, (None, None))
        return self._into(output, transposes.describe_all_to_all_single, tensor, arguments)

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        describe, arguments = transposes.describe_all_to_all_single, (outputs, tensors)
        return self._cut_into(outputs, describe, _joined(tensors), tuple(map(_sizes, arguments)))

    def barrier(self, opts: Any = None) -> Work:
        nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
        config = self._config
        if opts is not None and opts.timeout > timedelta(0):
            config = dataclasses.replace(default_config(), timeout=opts.timeout.total_seconds())
        earlier = list(self._backlog.unfinished)
        work = self._into(nothing, describe_barrier, nothing, (), config=config)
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
        describe: Describe,
        tensor: Tensor,
        arguments: tuple[Any, ...],
        op: ReduceOp | None = None,
        config: Config | None = None,
    ) -> Work:
        """The transport writes straight into `output`, where its layout allows."""
        call, config = call_name(describe), config or self._config
        array = to_numpy(call, tensor)
        request = Request(describe, array, arguments, _premultiplier(call, op))
        self._backlog.settle()
        checked = planning.check(request, self.collectives, config)
        plan = planning.plan_for(checked, self.collectives, _TAG, config)
        output = finished(call, output)
        if output is tensor and describe in _WORK_IN_PLACE:
            target, is_safe = array, True
        else:
            _check_outputs(call, [output], plan)
            target = to_numpy(call, output)
            is_safe = not np.may_share_memory(target, array)
        copies: Any = ()
        if not (is_safe and target.flags.c_contiguous and is_literal(output)):
            target = plan.allocate()
            copies = [(output, from_numpy(target).view(output.shape))]
        operation = plan.start(plan, checked.inputs, (target,), _TAG, calling_frame())
        return Work(self._backlog, [output], (operation,), copies)

    def _cut_into(
        self, pieces: list[Tensor], describe: Describe, tensor: Tensor, arguments: tuple[Any, ...]
    ) -> Work:
        call = call_name(describe)
        request = Request(describe, to_numpy(call, tensor).reshape(-1), arguments)
        plan = self._checked_plan(call, request, pieces)
        whole = plan.allocate()
        sources = from_numpy(whole).split(_sizes(pieces)) if pieces else ()
        copies = [(to, source.view(to.shape)) for to, source in zip(pieces, sources, strict=True)]
        operation = plan.start(plan, (request.array,), (whole,), _TAG, calling_frame())
        return Work(self._backlog, pieces, (operation,), copies)

    def _each_into(
        self,
        outputs: list[Tensor],
        describe: Describe,
        tensors: list[Tensor],
        arguments: tuple[Any, ...],
        op: ReduceOp | None = None,
    ) -> Work:
        if len(tensors) == 1:
            return self._into(outputs[0], describe, tensors[0], arguments, op)
        call = f"{call_name(describe)}_coalesced"
        premultiplier = _premultiplier(call, op)
        requests = [Request(describe, to_numpy(call, x), arguments, premultiplier) for x in tensors]
        for request, output in zip(requests, outputs, strict=True):
            self._checked_plan(call, request, [output])
        with outside_batch():
            results = launch.launch_all(call, requests, self.collectives, _TAG, self._config)
        copies = [
            (output, from_numpy(result._array).view(output.shape))
            for output, result in zip(outputs, results, strict=True)
        ]
        return Work(self._backlog, outputs, [result._pending for result in results], copies)

    def _checked_plan(self, call: str, request: Request, outputs: list[Tensor]) -> Plan:
        self._backlog.settle()
        checked = planning.check(request, self.collectives, self._config)
        plan = planning.plan_for(checked, self.collectives, _TAG, self._config)
        _check_outputs(call, outputs, plan)
        return plan


def _check_outputs(call: str, outputs: Sequence[Tensor], plan: Plan) -> None:
    result = plan.pattern.outputs[0]
    dtypes = {NUMPY_DTYPES[finished(call, output).dtype] for output in outputs}
    nbytes = sum([output.nbytes for output in outputs])
    if not dtypes <= {result.dtype} or nbytes != result.nbytes:
        given = "; ".join(f"shape={tuple(x.shape)}, dtype={x.dtype}" for x in outputs)
        raise ValueError(
            f"{call}: the output ({given}) must have the dtype and the number of elements "
            f"of the result ({result})"
        )


def _op(opts: Any) -> ReduceOp:
    return ReduceOp.SUM if opts is None else resolve_op(_TAG, getattr(opts, "reduceOp", opts))


def _premultiplier(call: str, op: ReduceOp | None) -> ReduceOp | None:
    if op is None or op._factor is None:
        return None
    return ReduceOp(op._name, to_numpy(call, op._factor)) if torch.is_tensor(op._factor) else op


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
