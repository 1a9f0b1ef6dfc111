"""The native function that gives an operation its buffers, and reads its inputs."""

from collections.abc import Sequence

from mpicoll._engine.operation import Operation
from mpicoll._native import capi
from mpicoll._native.loader import load

#: The addresses that `capture` takes after the stream.
Bases = Sequence[int]
Equipped = tuple[Operation, Bases]

capture = capi.builtin("capture", load("device.capture").address)
