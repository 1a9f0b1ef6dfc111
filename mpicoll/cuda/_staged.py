"""The staged route: pinned copies on a host transport. Peers cannot tell them from NumPy's."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._config import Config
from mpicoll._engine.channel import Channel
from mpicoll._engine.plan import Plan
from mpicoll._model.pattern import Messages, Movement, Pattern, Spec, c_strides, whole
from mpicoll._transports.placement import Strides
from mpicoll.cuda import _device
from mpicoll.cuda._device import Buffers
from mpicoll.cuda._packing import Fills, Layout, keep_own_message, without_own
from mpicoll.cuda._schedule import DeviceSchedule


def stand_in(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """A host array of this shape that takes no memory."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))


def _c_strides(specs: Sequence[Spec]) -> list[tuple[int, ...]]:
    return [c_strides(shape, dtype.itemsize) for shape, dtype in specs]


class _OnHostTransport(DeviceSchedule):
    """What is sent and received are the inputs and outputs of a host plan."""

    def __init__(
        self, device: Any, channel: Channel, pattern: Pattern, strides: Strides, config: Config
    ) -> None:
        # The pinned copies are ours, so MPI may read them where they are.
        config = dataclasses.replace(config, copy_input=False)
        self._plan = Plan.lowered(channel, pattern, strides, config).seal()
        super().__init__(device)

    def _for_steps(self, captured: Buffers) -> Buffers:
        return captured


class StagedArrays(_OnHostTransport):
    """Whole arrays go to the host and back."""

    def __init__(self, device: Any, channel: Channel, pattern: Pattern, config: Config) -> None:
        self._outputs = pattern.outputs
        self._unread: dict[int, np.ndarray] = {}  # as those of a broadcast's receivers are
        strides = _c_strides(pattern.inputs)
        if isinstance(pattern, Movement):
            read = {box.array for boxes in pattern.sends.values() for box in boxes}
            for index in set(range(len(strides))) - read:
                self._unread[index] = stand_in(*pattern.inputs[index])
                strides[index] = self._unread[index].strides
        super().__init__(device, channel, pattern, strides, config)

    def _capture(self, inputs: Buffers, outputs: Buffers) -> tuple[Buffers, Buffers]:
        receive = tuple(_device.pinned(*spec) for spec in self._outputs)
        send = tuple(
            self._unread[index] if index in self._unread else _device.download(array)
            for index, array in enumerate(inputs)
        )
        return send, receive

    def _finish(self, receive: Buffers, outputs: Buffers) -> None:
        for output, host in zip(outputs, receive, strict=True):
            _device.upload(output, host)


class StagedEdges(_OnHostTransport):
    """Only what peers need leaves the device, which of a halo exchange is a small part."""

    def __init__(self, device: Any, channel: Channel, pattern: Movement, config: Config) -> None:
        self._pattern, self._fills = pattern, Fills(pattern, device)
        self._sends, self._receives = (
            Layout(without_own(messages, pattern.rank), pattern.outputs[0].dtype)
            for messages in (pattern.sends, pattern.receives)
        )
        (inputs, sends), (outputs, receives) = map(_as_arrays, (self._sends, self._receives))
        on_host = dataclasses.replace(
            pattern,
            inputs=inputs,
            outputs=outputs,
            sends=sends,
            receives=receives,
            fills=(),
            blanks=(),
        )
        super().__init__(device, channel, on_host, _c_strides(inputs), config)

    def _capture(self, inputs: Buffers, outputs: Buffers) -> tuple[Buffers, Buffers]:
        self._fills.apply(outputs)
        keep_own_message(self._pattern, inputs, outputs)
        receive = _device.pinned((self._receives.items,), self._receives.dtype)
        send = _device.download(self._sends.pack(inputs))
        return _with_places(self._sends, send), _with_places(self._receives, receive)

    def _finish(self, receive: Buffers, outputs: Buffers) -> None:
        self._receives.unpack(_device.uploaded(receive[0]), outputs)


def _as_arrays(layout: Layout) -> tuple[tuple[Spec, ...], Messages]:
    """The flat buffer and then each box as an array, since peers compare the boxes' shapes."""
    shapes = [(layout.items,), *(box.shape for boxes in layout.messages.values() for box in boxes)]
    numbers = itertools.count(1)
    messages = {
        peer: [whole(box.shape)._replace(array=next(numbers)) for box in boxes]
        for peer, boxes in layout.messages.items()
    }
    return tuple(Spec(shape, layout.dtype) for shape in shapes), messages


def _with_places(layout: Layout, buffer: np.ndarray) -> Buffers:
    return (buffer, *(place for _, place in layout.places(buffer)))
