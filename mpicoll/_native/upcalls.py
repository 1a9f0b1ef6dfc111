"""The Python functions that kernels call, for whatever is new, rare or slow.

They belong to the layers above, so `mpicoll._upcalls` sets them all. A kernel holds the GIL when it
calls one, and passes on its exception.

Kernels also call what an object brings with it: a plan's `starter`, a bound call's `_restart` and
`_container`, the `wait` method of a pending call, and the look-ups of the Runtime's `key_functions`
and `is_library`.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from mpicoll._native import capi
from mpicoll._native.records import PayloadBlock, PlanRecord
from mpicoll._native.sharing import Record, Reference, Side, shared

# Classes of the layers above, which this one cannot import.
Operation = TypeVar("Operation")
BoundCall = TypeVar("BoundCall")

Ndarrays = tuple[np.ndarray, ...]


class _MakePlan(Protocol):
    def __call__(
        self, key: bytes, operands: bytes, inputs: Ndarrays, outs: Ndarrays | None, /, *call: Any
    ) -> PlanRecord | None: ...


class _SlowPath(Protocol):
    def __call__(
        self,
        entry_point: int,
        subject: Any,
        inputs: Any,
        outputs: Any,
        group: Any,
        tag: Any,
        config: Any,
        /,
        *arguments: Any,
    ) -> Any: ...


@shared
class Upcalls(Record[Side], Generic[Operation, BoundCall, Side]):
    # Reading a call
    #: When an input is neither an ndarray nor a plain number. It gets the subject, that input and
    #: the op, and gives None for the slow path.
    as_numpy: Reference[Callable[[Any, Any, Any], np.ndarray | None]]
    #: When the op has a factor, which then becomes an input. It gives None for the slow path.
    with_factors: Reference[Callable[[Any, Ndarrays], Ndarrays | None]]
    #: When no plan in the cache serves the call. It gives None for the slow path.
    make_plan: Reference[_MakePlan]
    #: When an entry point cannot read or plan a call, whose whole work this then does.
    slow_path: Reference[_SlowPath]
    #: In every call, to find where the program made it. This one is built into Python.
    get_frame: Reference[Callable[[int], FrameType]]
    #: When a result or the scratch memory is large, and no kept block fits so many bytes.
    take_result_block: Reference[Callable[[int], np.ndarray]]

    # Starting it
    #: When a call in a batch finds no bucket for its config, or has filled its bucket.
    tend_bucket: Reference[Callable[[Operation], object]]
    #: When a call can neither start as it is nor join one bucket. It is told whether the call
    #: gives a list, and gives the call's results.
    distribute: Reference[Callable[[Operation, bool], Any]]
    #: When an exchange has a row, whose index it gets, for a rank that is no peer. It raises.
    refuse_destination: Reference[Callable[[Operation, int], None]]
    #: When a tag holds characters that UTF-8 cannot.
    escape_tag: Reference[Callable[[str], str]]
    #: At a checkpoint, and when earlier operations of the group should be retired first.
    make_room: Reference[Callable[[Operation], None]]
    #: When a payload of so many bytes needs a block, and none of the latest is free and fits.
    take_payload_block: Reference[Callable[[int], PayloadBlock]]
    #: When MPI has returned an error from one of the call's first steps. It raises.
    fail_to_start: Reference[Callable[[Operation], None]]

    # Waiting for it
    #: When an operation has failed, is watched, or does not end soon. It gets the timeout.
    wait_slowly: Reference[Callable[[Operation, float | None], None]]
    #: When a blocking operation finds that it has many bytes to read from its peers' payloads.
    watch_residency: Reference[Callable[[int], None]]
    #: When a lazy result's `wait` has arguments, or is not for a plain operation.
    wait_for_result_slowly: Reference[Callable[..., Any]]
    #: When `float()` gets such a result, or one that is no float64.
    float_slowly: Reference[Callable[[Any], float]]
    #: When a result in the caller's array is dropped, and what it waits for does not end soon.
    wait_for_dropped: Reference[Callable[[Any], None]]

    # Bound calls
    #: When one is used out of turn, or with arguments, which a further True says. It raises.
    refuse_bound_call: Reference[Callable[[BoundCall], None]]
    #: When a start finds that an array has been resized or reshaped in place. It raises.
    refuse_changed_arrays: Reference[Callable[[BoundCall], None]]
    #: When compiled code meets an error in a thread that has no Python caller to raise it to.
    end_job_for_thread: Reference[Callable[[BaseException], None]]


#: Kernels find it at this symbol.
upcalls: Upcalls[Any, Any] = capi.keep_forever(Upcalls())
UPCALLS_SYMBOL = "mpicoll_upcalls"
