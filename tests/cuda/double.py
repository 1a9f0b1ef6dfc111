"""A stand-in for CuPy and numba.cuda on host memory, which punishes a missing synchronisation.

- A stream runs its work as late as it may: when it is synchronised, or one step each time that
  an event is asked.
- Device memory cannot be read by NumPy.
- As with CuPy's pool, a new block still has its last owner's work queued on the stream, and a
  dropped one gets the next owner's. That work scribbles on it.
- Dropping memory that another stream has yet to use is recorded in `faults`.

It has only what mpicoll calls. gpu/check_calls.py compares that with the real libraries.
"""

import collections
import itertools
import re
import threading
import types
import weakref

import numpy as np

_SCRIBBLE = 0xA5

faults = []
#: Bytes copied "to_host" and "to_device".
traffic = collections.Counter()
_streams = weakref.WeakValueDictionary()
_leases = weakref.WeakSet()
_stream_numbers = itertools.count(1)
_lock = threading.RLock()


class _Current(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], collections.defaultdict(list)


_current = _Current()


class Device:
    def __init__(self, device=None):
        self.id = _current.devices[-1] if device is None else device

    def use(self):
        _current.devices[-1] = self.id

    def __enter__(self):
        _current.devices.append(self.id)
        return self

    def __exit__(self, *_):
        _current.devices.pop()


class CUDARuntimeError(RuntimeError):
    pass


def getDeviceCount():
    return 2


def getDeviceProperties(device):
    return {"name": b"double"}


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = next(_stream_numbers), Device().id
        self._follows_null = not (null or non_blocking)
        self._queue = collections.deque()
        _streams[self.ptr] = self

    def _add(self, work, *arrays):
        """`work` must hold memory, not arrays: a real stream keeps nothing out of the pool."""
        assert self.device_id == Device().id, "the stream belongs to another device"
        for array in arrays:
            assert not isinstance(array, ndarray) or array.device.id == self.device_id
        leases = [x._lease if isinstance(x, ndarray) else _pinned_lease(x) for x in arrays]
        self._queue.append((work, {id(lease.memory) for lease in leases if lease is not None}))

    def _step(self):
        with _lock, np.errstate(all="ignore"):
            if self._follows_null:
                _null_streams[self.device_id].synchronize()
            if self._queue:
                self._queue.popleft()[0]()

    def synchronize(self):
        with _lock:
            while self._queue:
                self._step()

    @property
    def done(self):
        return not self._queue

    def record(self, event=None):
        event = event or Event()
        event._stream = self
        self._add(lambda: setattr(event, "_stream", None))
        return event

    def __enter__(self):
        _current.streams[self.device_id].append(self)
        return self

    def __exit__(self, *_):
        _current.streams[self.device_id].pop()


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._stream = None

    @property
    def done(self):
        if (stream := self._stream) is None:
            return True
        stream._step()
        return False


_null_streams = {}
for _number in range(getDeviceCount()):
    with Device(_number):
        _null_streams[_number] = Stream(null=True)


def get_current_stream():
    entered = _current.streams[Device().id]
    return entered[-1] if entered else _null_streams[Device().id]


class _Lease:
    """Dies with the last array on its memory. `stream` is None for pinned memory."""

    def __init__(self, nbytes, stream):
        self.memory, self.stream = np.full(nbytes, _SCRIBBLE, np.uint8), stream
        self.__array_interface__ = self.memory.__array_interface__
        self._scribble()
        _leases.add(self)

    def _scribble(self):
        memory = self.memory
        if self.stream is None:
            memory.fill(_SCRIBBLE)
        else:
            self.stream._queue.append((lambda: memory.fill(_SCRIBBLE), ()))

    def __del__(self):
        for stream in list(_streams.values()):
            pending = list(stream._queue) if stream is not self.stream else ()
            if any(id(self.memory) in used for _, used in pending):
                faults.append(f"{self.memory.size} bytes were dropped under a stream's work")
        self._scribble()


def _pinned_lease(host):
    while isinstance(host, np.ndarray):
        host = host.base
    return host if isinstance(host, _Lease) else None


def _late_view(host):
    """The same memory, without a hold on the pinned pool."""
    if (lease := _pinned_lease(host)) is None:
        return host
    offset = host.ctypes.data - lease.memory.ctypes.data
    return np.ndarray(host.shape, host.dtype, lease.memory, offset, host.strides)


def _nbytes(shape, dtype):
    return int(np.prod(shape)) * np.dtype(dtype).itemsize


def empty_pinned(shape, dtype=float):
    return np.ndarray(shape, dtype, np.asarray(_Lease(_nbytes(shape, dtype), None)))


class MemoryPointer:
    def __init__(self, mem, offset):
        self.ptr = mem + offset


class ndarray:
    def __init__(self, _values, _lease):
        self._values, self._lease = _values, _lease

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    ndim = property(lambda self: self._values.ndim)
    size = property(lambda self: self._values.size)
    itemsize = property(lambda self: self._values.itemsize)
    nbytes = property(lambda self: self._values.nbytes)
    flags = property(lambda self: self._values.flags)
    device = property(lambda self: Device(self._lease.stream.device_id))
    data = property(lambda self: MemoryPointer(self._values.ctypes.data if self.size else 0, 0))
    T = property(lambda self: self._view(self._values.T))

    @property
    def __cuda_array_interface__(self):
        return {**self._values.__array_interface__, "stream": get_current_stream().ptr}

    def __dlpack__(self, *, stream=None):
        return self

    def __dlpack_device__(self):
        return 2, self.device.id

    def _view(self, values):
        assert not values.size or np.may_share_memory(values, self._values), "it would be a copy"
        return ndarray(values, self._lease)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return self._view(self._values[index if ... in index else (*index, ...)])

    def __len__(self):
        return len(self._values)

    def reshape(self, *shape):
        return self._view(self._values.reshape(*shape))

    def ravel(self):
        return self._view(self._values.ravel())

    def get(self, stream=None, order="C", out=None, blocking=True):
        assert stream is None
        out = np.empty(self.shape, self.dtype, order) if out is None else out
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        assert blocking or _pinned_lease(out), "a copy to pageable memory blocks"
        target, source = _late_view(out), self._values
        get_current_stream()._add(lambda: np.copyto(target, source), self, out)
        traffic["to_host"] += self.nbytes
        if blocking:
            get_current_stream().synchronize()
        return out

    def set(self, arr):
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        target, source = self._values, _late_view(arr)
        get_current_stream()._add(lambda: np.copyto(target, source), self, arr)
        traffic["to_device"] += self.nbytes

    def fill(self, value):
        values = self._values
        get_current_stream()._add(lambda: values.fill(value), self)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __float__(self):
        return float(self.get())

    def __add__(self, other):
        return add(self, other)

    __radd__ = __add__

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs):
        return add(*inputs) if ufunc is np.add else NotImplemented

    def __array_function__(self, func, types, args, kwargs):
        if func is np.may_share_memory:
            return func(*(array._values for array in args))
        return func(args[0]._values) if func is np.ndim else NotImplemented


def empty(shape, dtype=float):
    lease = _Lease(_nbytes(shape, dtype), get_current_stream())
    return ndarray(np.ndarray(shape, dtype, lease.memory), lease)


def asarray(a):
    if isinstance(a, ndarray):
        return a
    if interface := getattr(a, "__cuda_array_interface__", None):
        _streams[interface["stream"]].synchronize()
        address = interface["data"][0]
        lease = next(x for x in _leases if 0 <= address - x.memory.ctypes.data < x.memory.size)
        return ndarray(_described(interface, lease), lease)
    host = np.array(a, order="C")
    result = empty(host.shape, host.dtype)
    result.set(host)
    return result


def asnumpy(a):
    return a.get()


def _described(interface, lease):
    """NumPy checks that it lies within the block."""
    offset = interface["data"][0] - lease.memory.ctypes.data
    shape, dtype, strides = interface["shape"], interface["typestr"], interface.get("strides")
    return np.ndarray(shape, dtype, lease.memory, offset, strides)


def from_dlpack(array):
    return array.__dlpack__(stream=get_current_stream().ptr)


def broadcast_to(array, shape):
    return array._view(np.broadcast_to(array._values, shape))


def copyto(dst, src):
    assert dst.dtype == src.dtype
    target, source = dst._values, np.broadcast_to(src._values, dst.shape)
    get_current_stream()._add(lambda: np.copyto(target, source), dst, src)


def add(x1, x2):
    operands = [getattr(x, "__cupy_get_ndarray__", lambda x=x: x)() for x in (x1, x2)]
    arrays = [x for x in operands if isinstance(x, ndarray)]
    result = empty(arrays[0].shape, arrays[0].dtype)
    values = [getattr(x, "_values", x) for x in (*operands, result)]
    get_current_stream()._add(lambda: np.add(*values), result, *arrays)
    return result


# numba.cuda. A kernel runs as plain Python, in a single thread.


class _Kernel:
    def __init__(self, function, signature):
        self._function, self._types = function, re.findall(r"(\w+)(\[::1\])?[,)]", signature)

    def __getitem__(self, configuration):
        _, _, stream = configuration

        def launch(*arguments):
            for argument, (name, is_array) in zip(arguments, self._types, strict=True):
                assert argument.dtype == name if is_array else type(argument) is int
            values = [getattr(argument, "_values", argument) for argument in arguments]
            arrays = [argument for argument in arguments if isinstance(argument, ndarray)]
            stream._add(lambda: self._function(*values), *arrays)

        return launch


def jit(func_or_sig=None, device=False):
    return func_or_sig if device else lambda function: _Kernel(function, func_or_sig)


def grid(ndim):
    return 0


def gridsize(ndim):
    return 1


def external_stream(ptr):
    return _streams[ptr]


def from_cuda_array_interface(desc, owner=None, sync=True):
    assert not sync or "stream" not in desc
    return ndarray(_described(desc, owner._lease), owner._lease)


def _module(name, *members, **others):
    module = types.ModuleType(name)
    vars(module).update({member.__name__: member for member in members}, **others)
    return module


_runtime = _module("cupy.cuda.runtime", getDeviceCount, getDeviceProperties, CUDARuntimeError)
_cuda = _module(
    "cupy.cuda", Device, Event, MemoryPointer, Stream, get_current_stream, runtime=_runtime
)
_numba_cuda = _module("numba.cuda", external_stream, from_cuda_array_interface, grid, gridsize, jit)
MODULES = {
    "cupy": _module(
        "cupy",
        *(ndarray, add, asarray, asnumpy, broadcast_to, copyto, empty, from_dlpack),
        cuda=_cuda,
        __version__="0",
    ),
    "cupyx": _module("cupyx", empty_pinned),
    "numba": _module("numba", cuda=_numba_cuda),
}
