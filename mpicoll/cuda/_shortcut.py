"""The short way in, for CuPy arrays of one GPU and their lazy results."""

from __future__ import annotations

import traceback
from threading import get_ident
from typing import Any

from numpy import ndarray as _host_array

from mpicoll._arrays.lazy import wait_tensor
from mpicoll._calls import entry
from mpicoll._calls.batch import open_scopes
from mpicoll._calls.collective import Inputs
from mpicoll._calls.reduce_op import Premultiplier
from mpicoll._engine.operation import Operation
from mpicoll._native.layout import DONE
from mpicoll.cuda import _calls, _pinned
from mpicoll.cuda._batches import join, queue_capture
from mpicoll.cuda._capture import capture
from mpicoll.cuda._device import ADDRESSES, FIRST_ADDRESS, check, cupy, driver, gpus, runtime
from mpicoll.cuda._lowering import lowering_for
from mpicoll.cuda._tensor import AsyncCudaTensor
from mpicoll.cuda._transfer import Transfer

_new, _ndarray, _start = object.__new__, cupy.ndarray, Operation.start
_current_context, _current_stream = driver.ctxGetCurrent, cupy.cuda.get_current_stream
_is_capturing = runtime.streamIsCapturing
#: In this release `ndarray(shape, dtype)` only wraps two private calls, and that takes a fifteenth
#: of a small collective's time.
_KNOWS_CONSTRUCTOR = cupy.__version__.startswith("14.")
_blank = _ndarray.__base__.__new__


def shortcut(
    subject: Any, array: Any, out: Any, group: Any, tag: Any, config: Any, arguments: Any
) -> Any:
    """Start a call with its arguments as written, or give None if they must be made plain.

    For one input and one new result this takes the steps of `_calls.launch` in a single frame,
    since each further Python function would add a twentieth to the time of a small call.
    """
    kind = type(array)
    if kind is Inputs or out is not None or (arguments and type(arguments[0]) is Premultiplier):
        return _any_call(subject, array, out, group, tag, config, arguments)
    if kind is not _ndarray:
        array = array.wait()
    gpu = gpus[(data := array.data).device_id]
    if _current_context() != gpu.context or _is_capturing((stream := _current_stream()).ptr):
        return _any_call(subject, array, out, group, tag, config, arguments)
    scope = open_scopes.get(get_ident()) if open_scopes else None
    lowering = lowering_for(gpu, scope is not None)
    offset = (data.ptr or FIRST_ADDRESS) - FIRST_ADDRESS
    try:
        operation = entry.prepare(
            subject,
            _host_array(array.shape, array.dtype, ADDRESSES, offset, array.strides),  # its outline
            (),
            group,
            tag,
            config,
            *arguments,
            lowering,
        )
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # printing the outline in them would crash
        raise
    if operation is None or len((plan := operation.plan).results) != 1:
        return _any_call(subject, array, out, group, tag, config, arguments)

    shape, dtype = plan.results[0]
    result = _new(AsyncCudaTensor)
    if _KNOWS_CONSTRUCTOR:
        (output := _blank(_ndarray))._init(shape, dtype)
    else:
        output = _ndarray(shape, dtype)
    result._array = output
    pinned = _pinned.take(gpu, plan.pinned_bytes)
    scratch = cupy.cuda.alloc(plan.device_bytes) if plan.device_bytes else None
    operation.inputs, block = (pinned, scratch, array, output), pinned.block
    bases = block.events_address, block.address, scratch.ptr if scratch else 0, output.data.ptr
    if scope is not None:
        queue_capture(gpu, scope, operation, bases, stream)
        result._pending = join(gpu, scope, operation)
        return result
    if (status := capture(operation, gpu.driver, True, stream.ptr, *bases)) != DONE:
        check(status)
    result._pending = Transfer(gpu, operation, operation)
    (plan.starter or _start)(operation)
    return result


def _any_call(
    subject: Any, inputs: Any, out: Any, group: Any, tag: Any, config: Any, arguments: Any
) -> Any:
    """It may have lists, `out`, several results, or a GPU that is not current."""
    outs: Any = ()
    if is_list := type(inputs) is Inputs:
        inputs = Inputs(map(wait_tensor, inputs))
    elif type(inputs) is not cupy.ndarray:
        inputs = inputs.wait()
    device = (inputs[0] if is_list else inputs).data.device_id
    if is_list or out is not None:
        if out is not None:
            outs = out if is_list and type(out) in (list, tuple) else (out,)
        for array in (*inputs, *outs) if is_list else outs:
            if type(array) is not cupy.ndarray or array.data.device_id != device:
                return None
        if is_list and out is not None and len(set(map(id, outs))) < max(len(outs), 1):
            return None
    if arguments and type(arguments[0]) is Premultiplier:
        return None
    gpu, call = gpus[device], (group, tag, config, *arguments)
    if driver.ctxGetCurrent() == gpu.context:
        results = _calls.launch(gpu, subject.name, subject, inputs, outs, call)
    else:
        with gpu:
            results = _calls.launch(gpu, subject.name, subject, inputs, outs, call)
    return results if is_list or results is None else results[0]
