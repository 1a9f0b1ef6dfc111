"""The Python objects whose fields the kernels read and write. `sharing` explains their types."""

from __future__ import annotations

from typing import Any

from mpicoll._native import capi
from mpicoll._native.sharing import Record, Reference, Side, shared
from mpicoll._native.word_types import Address, Object


@shared
class ChannelRecord(Record[Side]):
    rank: int  # -1 outside the group
    size: int
    local_rank: int  # on the window, which has the group's ranks on this node
    local_size: int
    started: int
    #: It is added to signatures. See `Channel.count_extra`.
    salt: int
    unfinished: int
    settled: int  # every rank is known to have finished the calls before this one
    first_pending: int  # equal to `started` if none is
    checkpoint: int  # the sequence of the next
    #: A call whose sequence has reached this cannot just start. It is the checkpoint, or 0 if
    #: Python must see every start.
    next_stop: int
    rings: Address  # a table with each rank's ring, or 0 without a window
    arenas: Address  # likewise
    uses_annexes: int
    #: Leaders start MPI's collectives in the order of the calls, which take tickets for that.
    tickets: int
    turn: int
    #: The pending and the latest operations, each at its sequence modulo the list's length.
    operations: Reference[list[Any]]


@shared
class PlanRecord(Record[Side]):
    #: Bit r modulo 64 is set for each local rank r that reads the payload.
    readers: int
    is_lengthy: int  # whether its steps run without the GIL
    keeps_inputs: int  # whether they are read after the call has returned
    is_split: int  # whether other plans do its work, a part each
    uses_thread: int  # whether the progress thread takes its operations on
    has_outs: int  # whether its outputs are the caller's
    is_blocking: int  # whether the call waits for the steps, the last of which makes the results
    inspect: Address  # a kernel that sees such an operation before it starts; 0 means it raised
    # If its arrays lie on a GPU: the outputs and the pinned memory that `device.capture` is given.
    device_outputs: int
    pinned_bytes: int
    # Formulas. `lines` and `patches` are tables of `layout.Line` and `layout.Patch`.
    is_fixed: int  # whether it serves only the operands with which `values` begins
    values: Address
    lines: Address
    line_count: int
    patches: Address
    patch_count: int
    # The timing of each kind of store, in the order of their numbers, in nanoseconds for a KiB.
    cached_time: int
    streamed_time: int
    prefetched_time: int
    stores: int  # the kind for the next call
    trials: int
    calls: int
    next_trial: int  # 0 if it is not timed
    bucket: Reference[Any]  # which one of a batch its calls join, if they are single and small
    channel: Reference[Any]
    config: Reference[Any]
    dtypes: Reference[tuple[Any, ...]]
    key: Reference[bytes]
    #: A function that starts its operations, where that takes more than `Operation.start`.
    starter: Reference[Any]
    table: Reference[bytes]


@shared
class OperationRecord(Record[Side]):
    sequence: int
    #: It is added to signatures: its channel's salt at its start, and twice the tag's digest.
    salt: int
    tag_digest: int  # 0 for the empty tag
    tag_text: Address  # the tag in UTF-8, which `tag` keeps alive
    tag_bytes: int
    status: int
    is_over: int
    #: Whether Python must see it end, since it has an event or an epilogue.
    is_watched: int
    lock: int
    step: Address  # the next
    progress: int  # how far that step has got
    bases: Address
    payload_stores: int
    payload_bytes: int  # as its plan's `inspect` has found
    ticket: int
    sender: int  # 1 + the rank whose message a kernel found to be unexpected
    # If its plan uses the progress thread
    job: int  # whether the progress thread has been given it
    previous_job: Object
    next_job: Object
    moved_at: int  # when it was submitted, or last took a step in that thread
    polled_at: int
    finished_at: int  # if that thread saw it end
    instruction: int  # with `code`, where the call was made
    code: Reference[Any]
    #: The results that a step has made, or the type of the error that prevented it.
    found: Reference[Any]
    inputs: Reference[tuple[Any, ...]]
    memory: Reference[bytes]  # the bases, requests and small buffers
    operands: Reference[bytes]  # if the plan has formulas
    outputs: Reference[tuple[Any, ...]]
    plan: Reference[Any]
    scratch: Reference[Any]
    table: Reference[bytes]
    tag: Reference[str]


@shared
class BucketRecord(Record[Side]):
    nbytes: int
    has_outs: int
    config: Reference[Any]
    operations: Reference[list[Any]]  # none of which starts


@shared
class BoundRecord(Record[Side]):
    """Its fields are private, since a public class inherits them."""

    _has_result: int
    _is_starting: int  # which may let other threads run
    _holds_number: int  # whether compiled code is reducing a number in its array
    _makes_results: int  # whether each start has a result of its own, for want of `out`
    _pending: Reference[Any]  # from its start until its wait
    _result: Reference[Any]
    _container: Reference[Any]  # list or tuple, if it makes a result of several arrays
    #: Which the template takes again, once the caller has let go of them.
    _earlier_outputs: Reference[Any]
    #: The arrays whose memory it uses. For each, `_layouts` has the words that must stay as they
    #: are: its address, its dtype's, its number of axes, and the length and stride of each axis.
    _arrays: Reference[tuple[Any, ...]]
    _layouts: Reference[bytes]
    #: The Operation whose plan and buffers each start uses. Without one, `_restart` gives an
    #: object to wait on, whose wait gives the result if the call makes one.
    _template: Reference[Any]
    _restart: Reference[Any]


@shared
class PayloadBlock(Record[Side]):
    """A block of the arena that holds a payload."""

    address: Address
    nbytes: int
    sequence: int
    readers: int
    channel: Reference[Any]


@shared
class JobBoard(Record[Side]):
    """What the progress thread shares with the threads that start and retire its operations."""

    stop: int
    asleep: int
    serial: int  # how many jobs there have been
    lock: int
    first: Object
    last: Object
    current: Object  # the job that the thread is in, which nobody else may unlink
    read_fd: int
    write_fd: int
    advance: Address


@shared
class Runtime(Record[Side]):
    """All that the kernels of a call need to know of the process, apart from the `upcalls`."""

    # Native functions
    add_to_key: Address
    advance: Address
    start: Address
    wait: Address
    board: Object  # the progress thread's, with the next two
    submit: Address
    withdraw: Address
    use_bound_call: Address
    padding: Address  # of a `layout.Padding`
    array_from_any: Address
    new_array: Address
    copy_array: Address
    set_base: Address
    call_finalizer: Address  # Python's own, which calls `__del__`
    # The offsets of slots, from `structs.slot_offset`
    lazy_array_offset: int
    lazy_pending_offset: int
    mesh_key_offset: int
    # What the kernels keep between calls
    result_block_turn: int
    spare_tuple_count: int
    next_trim: int  # the time in nanoseconds from which a checkpoint should trim the pools
    #: The latest of `key_functions` that is known by a handle of MPI, and where that lies.
    handle_type: Object
    handle_offset: int
    last_dtype: Object  # one of `dtypes`
    spare: Reference[Any]  # an Operation that can be used again
    spare_memory: Reference[bytes]  # for `kernels.spares`, as is the next
    spare_tuples: Reference[Any]
    #: A 0-d float64, which holds a call's input whenever nothing else refers to it.
    number: Reference[Any]
    users_code: Reference[Any]  # the last that was found not to be a library's
    # Containers that Python also uses
    dtypes: Reference[dict[Any, Any]]  # one of each set of equal ones, to stand for them in keys
    is_library: Reference[dict[Any, bool]]
    key_functions: Reference[dict[type, Any]]
    #: The latest small ones, which serve again once nothing else refers to them.
    result_blocks: Reference[list[Any]]
    payload_blocks: Reference[list[PayloadBlock]]
    open_scopes: Reference[dict[int, Any]]
    plans: Reference[list[tuple[Any, ...]]]
    # Constants
    array_type: Reference[type]
    float64_type: Reference[type]
    group_type: Reference[type]
    mesh_type: Reference[type]
    int64_dtype: Reference[Any]
    uint8_dtype: Reference[Any]
    lazy_out_type: Reference[type]
    lazy_type: Reference[type]
    list_of_inputs_type: Reference[type]
    module_name: Reference[str]
    one: Reference[object]
    operation_type: Reference[type]
    parts_subject: Reference[Any]
    premultiplier_type: Reference[type]
    scalar_type: Reference[type]
    #: The symbol PyExc_TypeError would not do: importing Numba gives it another meaning in LLVM.
    type_error: Reference[type]
    wait_name: Reference[str]


#: `mpicoll._upcalls` gives it what belongs to the layers above, and `_engine.runtime` the rest. The
#: address of a kernel is set when that is loaded. Kernels find the Runtime at this symbol.
runtime: Runtime = capi.keep_forever(Runtime())
RUNTIME_SYMBOL = "mpicoll_runtime"
