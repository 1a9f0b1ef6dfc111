"""The Python objects whose fields the kernels read and write.

A field that is annotated `int` is a raw 64-bit word, which a kernel may touch without the GIL.
Any other holds a reference, and reads as None while it is unset.
"""

from __future__ import annotations

import ctypes
from typing import Any, TypeVar

from mpicoll._native import capi
from mpicoll._native.layout import WORD

Record = TypeVar("Record", bound=type)

#: The words with which every object begins. The last is its type.
OBJECT_HEAD = tuple(f"head{index}" for index in range(object.__basicsize__ // WORD))


def _shared(outline: Record) -> Record:
    kinds = outline.__annotations__
    numbers = [name for name in kinds if kinds[name] == "int"]
    references = sorted(kinds.keys() - numbers)  # as Python lays out slots
    fields = (*OBJECT_HEAD, *numbers, *references)
    base = capi.type_with_room(len(numbers) * WORD)
    record: Any = type(outline.__name__, (base,), {"__slots__": references, "_fields": fields})
    for name in kinds:
        kind = ctypes.c_int64 if name in numbers else ctypes.py_object
        capi.add_member(record, name, kind, fields.index(name) * WORD)
    return record  # type: ignore[no-any-return]


@_shared
class ChannelRecord:
    rank: int  # -1 outside the group
    size: int
    local_rank: int  # on the window, which has the group's ranks on this node
    local_size: int
    started: int
    #: It is added to signatures. See `Channel.count_extra`.
    skew: int
    unfinished: int
    settled: int  # every rank is known to have finished the calls before this one
    first_pending: int  # equal to `started` if none is
    #: A call whose sequence has reached this must first call `make_room`.
    next_checkpoint: int
    rings: int  # address of a table with each rank's ring, or 0 without a window
    arenas: int  # likewise
    pids: int  # likewise
    uses_annexes: int
    #: Leaders start MPI's collectives in the order of the calls, which take tickets for that.
    tickets: int
    turn: int
    #: The pending and the latest operations, each at its sequence modulo the list's length.
    operations: list[Any]


@_shared
class PlanRecord:
    #: Bit r modulo 64 is set for each local rank r that reads the payload.
    readers: int
    is_lengthy: int  # whether its steps run without the GIL
    keeps_inputs: int  # whether they are read after the call has returned
    is_split: int  # whether other plans do its work, a part each
    has_errand: int  # whether the progress thread takes its operations on
    has_outs: int  # whether its outputs are the caller's
    inspect: int  # a kernel that sees the operation before it starts, and gives 0 if it raised
    # Formulas. Each patch is the index of a word of the table, and of the value that it gets.
    values: int
    lines: int
    line_count: int
    patches: int
    patch_count: int
    # The timing of the two kinds of store, in nanoseconds for a KiB of payload.
    cached_time: int
    streamed_time: int
    streams: int
    calls: int
    next_trial: int  # 0 if it is not timed
    bucket: Any  # which one of a batch its calls join, if they are single and small
    channel: Any
    config: Any
    dtypes: tuple[Any, ...]
    key: bytes
    #: A function that starts its operations, where that takes more than `Operation.start`.
    starter: Any
    table: bytes


@_shared
class OperationRecord:
    sequence: int
    #: It is added to signatures: its channel's skew at its start, and twice the tag's digest.
    skew: int
    tag_digest: int  # 0 for the empty tag
    tag_text: int  # the address of the tag in UTF-8, which `tag` keeps alive
    tag_bytes: int
    status: int
    is_over: int
    #: Whether Python must see it end, since it has an event or an epilogue.
    is_watched: int
    lock: int
    step: int  # address of the next
    progress: int  # how far that step has got
    bases: int
    payload_stores: int
    lender: int  # the process in whose memory RECEIVE lies, or 0
    ticket: int
    sender: int  # 1 + the rank whose message a kernel found to be unexpected
    # With an errand
    job: int  # whether the progress thread has been given it
    previous_job: int
    next_job: int
    moved_at: int  # when it was submitted, or last took a step in that thread
    polled_at: int
    finished_at: int  # if that thread saw it end
    instruction: int  # with `code`, where the call was made
    code: Any
    found: Any  # the results that a step has made, or the type of the error that prevented it
    inputs: tuple[Any, ...]
    memory: bytes  # the bases, requests and small buffers
    operands: bytes  # if the plan has formulas
    outputs: tuple[Any, ...]
    plan: Any
    scratch: Any
    table: bytes
    tag: str


@_shared
class BucketRecord:
    nbytes: int
    has_outs: int
    config: Any
    operations: list[Any]  # none of which starts


@_shared
class BoundRecord:
    """Its fields are private, since a public class inherits them."""

    _has_result: int
    _is_starting: int  # which may let other threads run
    _holds_number: int  # whether compiled code is reducing a number in its array
    _makes_results: int  # whether each start has a result of its own, for want of `out`
    _pending: Any  # from its start until its wait
    _result: Any
    _container: Any  # list or tuple, if it makes a result of several arrays
    _earlier_outputs: Any  # which the template takes again, once the caller has let go of them
    #: The arrays whose memory it uses. For each, `_layouts` has the words that must stay as they
    #: are: its address, its dtype's, its number of axes, and the length and stride of each axis.
    _arrays: tuple[Any, ...]
    _layouts: bytes
    #: The Operation whose plan and buffers each start borrows. Without one, `_restart` gives an
    #: object to wait on, whose wait gives the result if the call makes one.
    _template: Any
    _restart: Any


@_shared
class Loan:
    """A block of the arena that holds a payload."""

    address: int
    nbytes: int
    sequence: int
    readers: int
    channel: Any


@_shared
class JobBoard:
    """What the progress thread shares with the threads that start and retire its operations."""

    stop: int
    asleep: int
    serial: int  # how many jobs there have been
    lock: int
    first: int
    last: int
    current: int  # the job that the thread is in, which nobody else may unlink
    read_fd: int
    write_fd: int
    advance: int


@_shared
class Runtime:
    """All that the kernels of a call need to know of the process."""

    # Native functions
    add_to_key: int
    advance: int
    start: int
    board: int  # the progress thread's, with the next two
    submit: int
    withdraw: int
    use_bound_call: int
    array_from_any: int
    new_array: int
    copy_array: int
    set_base: int
    # The offsets of slots, from `structs.slot_offset`
    lazy_array_offset: int
    lazy_pending_offset: int
    mesh_key_offset: int
    # What the kernels keep between calls
    lease_turn: int
    last_dtype: int  # one of `dtypes`
    spare: Any  # an Operation that can be used again
    number: Any  # a 0-d float64, which holds a call's input whenever nothing else refers to it
    users_code: Any  # the last that was found not to be a library's
    # Python's, and what they keep
    as_numpy: Any
    borrow: Any
    detour: Any
    distribute: Any
    dtypes: dict[Any, Any]  # one of each set of equal ones, to stand for them in keys
    end_job_for_thread: Any
    escape_tag: Any
    fail_to_start: Any
    get_frame: Any
    is_library: dict[Any, bool]
    key_functions: dict[type, Any]
    lease_block: Any
    leases: list[Any]  # the latest small ones, which serve again once nothing else refers to them
    loans: list[Loan]
    make_plan: Any
    refuse_bound_call: Any
    refuse_changed_arrays: Any
    refuse_destination: Any
    make_room: Any
    open_scopes: dict[int, Any]
    plans: list[tuple[Any, ...]]
    tend_bucket: Any
    float_slowly: Any
    wait_for_dropped: Any
    wait_slowly: Any
    with_factors: Any
    # Constants
    array_type: type
    float64_type: type
    group_type: type
    mesh_type: type
    if_planned: Any
    int64_dtype: Any
    into_type: type
    lazy_out_type: type
    lazy_type: type
    list_of_inputs_type: type
    module_name: str
    one: object
    operation_type: type
    parts_subject: Any
    plan_type: type
    premultiplier_type: type
    scalar_type: type
    unstarted_type: type
    wait_name: str


#: The layers above fill it in. Kernels find it at this symbol.
runtime: Runtime = capi.keep_forever(Runtime())
RUNTIME_SYMBOL = "mpicoll_runtime"
