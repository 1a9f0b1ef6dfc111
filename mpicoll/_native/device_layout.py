"""The fields of the steps that work on a GPU. `kernels.device` takes them, without CuPy."""

from typing import NamedTuple

from mpicoll._native.word_types import Address

#: The length of the argument of the CUDA kernels in cuda/boxes.cu. CUDA allows 4 KiB.
ARGUMENT_WORDS = 480
#: The events that an operation has at its base EVENTS. Two let a copy run while one is awaited.
EVENT_COUNT = 2
#: The `progress` of an operation that only has to see its last copy end.
AT_LAST_COPY = -1


class Driver(NamedTuple):
    """How the steps reach one GPU. The fields of each step begin with the address of this."""

    context: Address
    stream: Address  # ours, for all that follows the capture
    cuCtxGetCurrent: Address
    cuCtxSetCurrent: Address
    cuMemcpyAsync: Address
    cuLaunchKernel: Address
    cuEventRecord: Address
    cuEventQuery: Address
    cuEventSynchronize: Address
    cuStreamSynchronize: Address


class DeviceCopy(NamedTuple):
    """For `device.copy`, which queues a copy of consecutive bytes."""

    driver: Address
    target: int
    target_offset: int
    source: int
    source_offset: int
    nbytes: int


class Launch(NamedTuple):
    """For `device.launch`. Its Relocations follow, and then the words of the kernel's argument."""

    driver: Address
    function: Address
    blocks: int
    boxes: int
    threads: int
    relocations: int
    words: int


class Relocation(NamedTuple):
    """A word of a kernel's argument that gets the address of a base."""

    word: int
    base: int


class Event(NamedTuple):
    """For `device.record` and `device.await_event`."""

    driver: Address
    event: int
    is_last: int  # whether the operation ends with it


class Bounce(NamedTuple):
    """For `device.download` and `device.upload`, between device and pageable memory."""

    driver: Address
    device: int
    device_offset: int
    host_offset: int  # in SCRATCH
    nbytes: int
    buffers: int  # offset in PINNED of a buffer for each event
    piece_bytes: int
