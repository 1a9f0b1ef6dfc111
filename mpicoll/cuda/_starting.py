"""Starting a call that has a plan. `_schedule` gives the order of things."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from itertools import starmap
from operator import call
from threading import get_ident
from typing import Any

from mpicoll._calls import entry
from mpicoll._calls.batch import Buckets, join_bucket, open_scopes
from mpicoll._calls.planning import PARTS
from mpicoll._errors import CollectiveMismatch
from mpicoll.cuda._device import DeviceArray, Gpu, callers_stream, cupy, runtime
from mpicoll.cuda._plan import DevicePlan, Share
from mpicoll.cuda._tensor import AsyncCudaTensor, CudaOut
from mpicoll.cuda._transfer import Job, Transfer, reap

_new = object.__new__


def lazy_results(
    plan: DevicePlan, inputs: Sequence[DeviceArray], outs: Sequence[DeviceArray], tag: str
) -> list[AsyncCudaTensor]:
    """The plan's GPU must be current."""
    stream = callers_stream(plan.name)
    arrays, results = [*inputs], []
    # They are made first, so that nothing can fail once the call has started.
    for output in outs or starmap(cupy.ndarray, plan.results):
        result = _new(CudaOut if outs else AsyncCudaTensor)
        result._array, result._pending = output, None
        arrays.append(output)
        results.append(result)
    if open_scopes and (scope := open_scopes.get(get_ident())) is not None:
        _start_in_batch(scope, plan, arrays, results, stream, tag)
    else:
        transfer = start(plan, arrays, stream.ptr, tag)
        for result in results:
            result._pending = transfer
    return results


def start(plan: DevicePlan, arrays: Sequence[DeviceArray], stream: int, tag: str) -> Transfer:
    """`arrays` are the inputs and then the outputs. If it raises, all or nothing has been sent."""
    jobs = _capture(plan.gpu, plan.shares, arrays, stream)
    runtime.streamSynchronize(stream)
    transfer = Transfer(plan.gpu, jobs, arrays)
    operations = transfer.sources
    for _, bases, schedule, workspace in jobs:
        operations.append(schedule.bind(workspace, bases, arrays, tag))
    if len(operations) == 1:
        operations[0].launch()
        return transfer
    with plan.channel.keeping_step():
        for at, operation in enumerate(operations):
            plan.channel.count_extra(at > 0)
            operation.launch()
    return transfer


def _capture(
    gpu: Gpu, shares: Sequence[Share], arrays: Sequence[DeviceArray], stream: int
) -> list[Job]:
    if gpu.unwatched:
        reap(gpu)
    jobs: list[Job] = []
    for schedule, places, _ in shares:
        workspace = schedule.idle.pop() if schedule.idle else schedule.new_workspace()
        bases = workspace.bases[:]
        for at in places:
            bases.append(arrays[at].data.ptr)
        jobs.append((schedule.finish, bases, schedule, workspace))
    try:
        for _, bases, schedule, _ in jobs:
            for work in schedule.capture:
                call(*work(bases, stream))
        for _, bases, schedule, _ in jobs:
            for work in schedule.settle:
                call(*work(bases, stream))
    except BaseException:
        with contextlib.suppress(RuntimeError):  # the workspaces are about to be dropped
            runtime.streamSynchronize(stream)
        raise
    return jobs


def _start_in_batch(
    scope: Buckets,
    plan: DevicePlan,
    arrays: Sequence[DeviceArray],
    results: list[AsyncCudaTensor],
    stream: Any,
    tag: str,
) -> None:
    """Nothing waits for the capture before the scope sends something."""
    gpu, shares, first_output = plan.gpu, plan.shares_in_batch, len(arrays) - len(results)
    plan.channel.check_usable()
    jobs = _capture(gpu, shares, arrays, stream.ptr)
    # Until then the scope keeps the workspaces, even if the call fails.
    finish = scope.captures.setdefault(
        (gpu, stream.ptr), functools.partial(_drain, gpu, stream, [])
    )
    finish.args[-1].append((jobs, arrays))  # type: ignore[attr-defined]
    operations = [
        entry.prepare(
            *(PARTS, workspace.inputs, workspace.outputs),
            *(plan.group, tag, plan.config, plan.name, share.joins_as),
        )
        if share.joins_as
        else schedule.bind(workspace, bases, arrays, tag)
        for share, (_, bases, schedule, workspace) in zip(shares, jobs, strict=True)
    ]
    try:
        for share, job, operation in zip(shares, jobs, operations, strict=True):
            if share.joins_as:
                bucket = join_bucket(operation, share.schedule.pattern.batch_bytes)
            else:
                bucket = scope.hold(operation)
            # A bucket's calls finish together, so that their waits too block only once.
            transfer = scope.notes.setdefault((gpu, bucket), Transfer(gpu, [], []))
            transfer.sources = [bucket]
            transfer.jobs.append(job)
            transfer.arrays.append(arrays)
            for at in share.places:
                if at >= first_output:
                    results[at - first_output]._pending = transfer
    except BaseException as error:
        if not isinstance(error, CollectiveMismatch):
            plan.channel.fall_out_of_step(error)
        raise


def _drain(gpu: Gpu, stream: Any, kept: list[Any]) -> None:
    with gpu:
        runtime.streamSynchronize(stream.ptr)
