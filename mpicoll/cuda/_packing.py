"""Copies between the boxes of device arrays and flat buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mpicoll._model.pattern import Box, Messages, Movement, Pattern
from mpicoll._transports.mpi_calls import Span
from mpicoll.cuda import _device
from mpicoll.cuda._device import Buffers, DeviceArray


def without_own(messages: Messages, rank: int) -> Messages:
    return {peer: boxes for peer, boxes in messages.items() if peer != rank}


class Layout:
    """Messages that follow each other in a flat buffer. A pattern has only one dtype to send."""

    def __init__(self, messages: Mapping[int, Sequence[Box]], dtype: np.dtype[Any]) -> None:
        self.messages, self.dtype, self.items = messages, dtype, 0
        self.spans: dict[int, Span] = {}
        for peer, boxes in messages.items():
            items = sum(box.size for box in boxes)
            self.spans[peer] = Span(self.items * dtype.itemsize, items * dtype.itemsize)
            self.items += items

    def places(self, buffer: Any) -> Iterator[tuple[Box, Any]]:
        """Each box, and its place in a buffer on the device or the host."""
        return places([box for boxes in self.messages.values() for box in boxes], buffer)

    def empty(self) -> DeviceArray:
        return _device.empty((self.items,), self.dtype)

    def pack(self, arrays: Buffers) -> DeviceArray:
        buffer = self.empty()
        for box, place in self.places(buffer):
            _device.copy(place, _device.window(arrays[box.array], box))
        return buffer

    def unpack(self, buffer: DeviceArray, arrays: Buffers) -> None:
        for box, place in self.places(buffer):
            _device.copy(_device.window(arrays[box.array], box), place)


def places(boxes: Sequence[Box], buffer: Any) -> Iterator[tuple[Box, Any]]:
    start = 0
    for box in boxes:
        yield box, buffer[start : start + box.size].reshape(box.shape)
        start += box.size


def part_of(buffer: DeviceArray, span: Span) -> DeviceArray:
    return buffer[span.offset // buffer.itemsize : span.end // buffer.itemsize]


class Fills:
    """A pattern's fill values, held on the device."""

    def __init__(self, pattern: Pattern, device: Any) -> None:
        with _device.drained(device):  # later calls may come on other streams
            self._fills = [
                (_device.uploaded(value), box) for value, box in pattern.fills + pattern.blanks
            ]

    def apply(self, outputs: Buffers) -> None:
        for value, box in self._fills:
            _device.copy(_device.window(outputs[box.array], box), value)


def keep_own_message(pattern: Movement, inputs: Buffers, outputs: Buffers) -> None:
    for source, target in pattern.own_copies:
        _device.copy(
            _device.window(outputs[target.array], target),
            _device.window(inputs[source.array], source),
        )
