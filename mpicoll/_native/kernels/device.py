"""The steps that work on a GPU. They call CUDA's driver, whose functions are plain C like MPI's.

Each queues its work on the stream at the operation's base STREAM. That is the caller's stream
during `capture`, and ours afterwards. Any thread may take a step, and borrows the context for it.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import types

from mpicoll._native import device_layout, layout
from mpicoll._native.device_layout import ARGUMENT_WORDS, AT_LAST_COPY, EVENT_COUNT
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    addresses,
    copy_bytes,
    helper,
    indirect_call,
    objects,
    record_at,
    stack_bytes,
    words,
)
from mpicoll._native.layout import (
    CUDA_ERRORS,
    DONE,
    EVENTS,
    PAUSE,
    PENDING,
    PINNED,
    REQUESTS,
    RUN,
    SCRATCH,
    STREAM,
    WORD,
)
from mpicoll._native.word_types import NO_ADDRESS, Address, Object

_driver_at, _copy_at = record_at(device_layout.Driver), record_at(device_layout.DeviceCopy)
_event_at, _bounce_at = record_at(device_layout.Event), record_at(device_layout.Bounce)
_launch_at, _LAUNCH_BYTES = record_at(device_layout.Launch), layout.size_of(device_layout.Launch)
_relocation_at = record_at(device_layout.Relocation)
_RELOCATION_BYTES = layout.size_of(device_layout.Relocation)
_step_at, _STEP_BYTES = record_at(layout.Step), layout.size_of(layout.Step)
_run_at, _RUN_BYTES = record_at(layout.Run), layout.size_of(layout.Run)

_call_with_one: Callable[[Address, Address], int] = indirect_call(1, types.int32)
_call_record: Callable[[Address, Address, Address], int] = indirect_call(2, types.int32)
_call_copy: Callable[[Address, Address, Address, int, Address], int] = indirect_call(4, types.int32)
_call_launch: Callable[..., int] = indirect_call(11, types.int32)
_call_kernel: Callable[[Address, Object, Address], int] = indirect_call(2)
_NOT_READY = 600  # CUDA_ERROR_NOT_READY

# The arguments of `capture`. The addresses of the new outputs follow.
_OPERATION, _DRIVER, _BLOCKS, _STREAM, _EVENTS, _PINNED, _DEVICE, _OUTPUTS = range(8)


@helper
def _base(handle: Object, base: int) -> Address:
    return addresses(py.operation_at(handle).bases)[base]


@helper
def _event(handle: Object, number: int) -> Address:
    return addresses(_base(handle, EVENTS))[number % EVENT_COUNT]


@helper
def _enter(driver: Address) -> Address:
    """Make the GPU's context current, and give the one that was."""
    own, earlier = _driver_at(driver), stack_bytes(WORD)
    addresses(earlier)[0] = NO_ADDRESS
    _call_with_one(own.cuCtxGetCurrent, earlier)
    if addresses(earlier)[0] != own.context:
        _call_with_one(own.cuCtxSetCurrent, own.context)
    return addresses(earlier)[0]


@helper
def _leave(driver: Address, earlier: Address, error: int) -> int:
    """Give the thread back its context. Returns the status that goes with CUDA's last answer."""
    if earlier != _driver_at(driver).context:
        _call_with_one(_driver_at(driver).cuCtxSetCurrent, earlier)
    if error == _NOT_READY:
        return PENDING
    return CUDA_ERRORS + error if error else DONE


def copy(handle: Object, fields: Address) -> int:
    step = _copy_at(fields)
    target = _base(handle, step.target) + step.target_offset
    source = _base(handle, step.source) + step.source_offset
    earlier, function = _enter(step.driver), _driver_at(step.driver).cuMemcpyAsync
    error = _call_copy(function, target, source, step.nbytes, _base(handle, STREAM))
    return _leave(step.driver, earlier, error)


def launch(handle: Object, fields: Address) -> int:
    step, relocations = _launch_at(fields), fields + _LAUNCH_BYTES
    argument, arguments = stack_bytes(ARGUMENT_WORDS * WORD), stack_bytes(WORD)
    copy_bytes(argument, relocations + step.relocations * _RELOCATION_BYTES, step.words * WORD)
    for index in range(step.relocations):
        relocation = _relocation_at(relocations + index * _RELOCATION_BYTES)
        addresses(argument)[relocation.word] = _base(handle, relocation.base)
    addresses(arguments)[0] = argument
    earlier, function = _enter(step.driver), _driver_at(step.driver).cuLaunchKernel
    x, y, stream = step.blocks, step.boxes, _base(handle, STREAM)
    error = _call_launch(
        function, step.function, x, y, 1, step.threads, 1, 1, 0, stream, arguments, 0
    )
    return _leave(step.driver, earlier, error)


@helper
def _record(handle: Object, driver: Address, number: int) -> int:
    function = _driver_at(driver).cuEventRecord
    return _call_record(function, _event(handle, number), _base(handle, STREAM))


def record(handle: Object, fields: Address) -> int:
    step = _event_at(fields)
    earlier = _enter(step.driver)
    return _leave(step.driver, earlier, _record(handle, step.driver, step.event))


def await_event(handle: Object, fields: Address) -> int:
    step = _event_at(fields)
    if step.is_last:
        py.operation_at(handle).progress = AT_LAST_COPY
    earlier = _enter(step.driver)
    error = _call_with_one(_driver_at(step.driver).cuEventQuery, _event(handle, step.event))
    return _leave(step.driver, earlier, error)


@helper
def _piece(handle: Object, fields: Address, piece: int) -> tuple[Address, Address, Address, int]:
    """Where it lies on the device, in its pinned buffer and on the host, and its size."""
    step = _bounce_at(fields)
    first = piece * step.piece_bytes
    return (
        _base(handle, step.device) + step.device_offset + first,
        _base(handle, PINNED) + step.buffers + piece % EVENT_COUNT * step.piece_bytes,
        _base(handle, SCRATCH) + step.host_offset + first,
        min(step.piece_bytes, step.nbytes - first),
    )


def download(handle: Object, fields: Address) -> int:
    """It blocks, as a capture does. Each piece comes down while the one before is put away."""
    step, stream = _bounce_at(fields), _base(handle, STREAM)
    driver, earlier, error = _driver_at(step.driver), _enter(step.driver), 0
    pieces = -(-step.nbytes // step.piece_bytes)
    for piece in range(pieces + 1):
        if piece < pieces and not error:
            on_device, pinned, _, nbytes = _piece(handle, fields, piece)
            error = _call_copy(driver.cuMemcpyAsync, pinned, on_device, nbytes, stream)
            error = error or _record(handle, step.driver, piece)
        if piece and not error:
            error = _call_with_one(driver.cuEventSynchronize, _event(handle, piece - 1))
            _, pinned, on_host, nbytes = _piece(handle, fields, piece - 1)
            copy_bytes(on_host, pinned, nbytes)
    return _leave(step.driver, earlier, error)


def upload(handle: Object, fields: Address) -> int:
    """Each piece goes up while the next is fetched. The last two are only queued."""
    step, operation, stream = _bounce_at(fields), py.operation_at(handle), _base(handle, STREAM)
    driver, earlier, error = _driver_at(step.driver), _enter(step.driver), 0
    while operation.progress * step.piece_bytes < step.nbytes and not error:
        error = _call_with_one(driver.cuEventQuery, _event(handle, operation.progress))
        if not error:
            on_device, pinned, on_host, nbytes = _piece(handle, fields, operation.progress)
            copy_bytes(pinned, on_host, nbytes)
            error = _call_copy(driver.cuMemcpyAsync, on_device, pinned, nbytes, stream)
            error = error or _record(handle, step.driver, operation.progress)
            operation.progress += 1
    if not error:
        operation.progress = 0
    return _leave(step.driver, earlier, error)


@helper
def _queue(handle: Object) -> int:
    """Take the steps up to a PAUSE or the end. All are of this module, and none has to wait."""
    operation = py.operation_at(handle)
    while _step_at(operation.step).kind == RUN:
        fields = operation.step + _STEP_BYTES
        status = _call_kernel(_run_at(fields).kernel, handle, fields + _RUN_BYTES)
        if status != DONE:
            return status
        operation.step += _step_at(operation.step).nbytes
    if _step_at(operation.step).kind == PAUSE:
        operation.step += _step_at(operation.step).nbytes
    return DONE


def queue_rest(handle: Object) -> int:
    """For an operation that never starts, since a bucket of a batch has sent its data."""
    return _queue(handle)


def capture(bound_to: Object, arguments: Address, count: int) -> Object:
    """Give an operation that has yet to start its bases, and take its first steps.

    So an error here comes before anything is sent. It is a built-in function with the arguments
    that are listed above, and gives a status. If `blocks`, the stream has then done its work.
    """
    given, overflow = objects(arguments), stack_bytes(WORD)
    handle, driver = given[_OPERATION], NO_ADDRESS + py.int_value(given[_DRIVER], overflow)
    bases = py.operation_at(handle).bases
    for index in range(_OUTPUTS - _STREAM):
        words(bases)[STREAM + index] = py.int_value(given[_STREAM + index], overflow)
    outputs = _base(handle, REQUESTS) - (count - _OUTPUTS) * WORD  # the requests follow the bases
    for index in range(count - _OUTPUTS):
        words(outputs)[index] = py.int_value(given[_OUTPUTS + index], overflow)
    blocks = given[_BLOCKS] == py.true()

    thread = py.release_gil()
    status = _queue(handle)
    if blocks or status != DONE:  # the buffers of a call that fails are about to be dropped
        error = _call_with_one(_driver_at(driver).cuStreamSynchronize, _base(handle, STREAM))
        status = CUDA_ERRORS + error if error and status == DONE else status
    py.take_gil(thread)
    addresses(bases)[STREAM] = _driver_at(driver).stream
    return py.new_int(status)
