"""A plan's steps as text, for whoever works on the engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mpicoll import _mpi
from mpicoll._native import device_layout, layout, loader
from mpicoll._native.layout import WORD

_KINDS = {
    getattr(layout, name): name
    for name in (
        *("COPY", "PAUSE", "PUBLISH", "AWAIT", "OPEN", "FOLD", "CLAIM", "COLLECT", "DESCRIBE"),
        *("CALL", "TEST_MPI", "RUN", "FINALLY"),
    )
}
_BASES = {
    getattr(layout, name): name.lower()
    for name in (
        *("TABLE", "SEND", "RECEIVE", "REQUESTS", "BASES", "SLOT", "SCRATCH", "CALL_NUMBER"),
        *("PINNED", "DEVICE"),
    )
}
_LARGEST_COUNT = 1 << 30  # a larger argument is an address or one of MPI's handles


class Listing:
    """Ranks are those within the node, except in the arguments of MPI's functions."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs

    def lines(self, steps: Iterable[tuple[int, Sequence[int]]]) -> Iterator[str]:
        for number, (kind, fields) in enumerate(steps, 1):
            name = _KINDS.get(kind, f"kind {kind}")
            describe = getattr(self, f"_{name.lower()}", None)
            yield f"{number:3} {name:8} {describe(fields) if describe else ''}".rstrip()

    def _place(self, base: int, offset: int) -> str:
        if base == layout.NOWHERE:
            return str(offset) if abs(offset) < _LARGEST_COUNT else "handle"
        array = base - layout.FIRST_ARRAY
        name = _BASES.get(base) or (
            f"input{array}" if array < self._inputs else f"output{array - self._inputs}"
        )
        return f"{name}{offset:+}" if offset else name

    def _copy(self, fields: Sequence[int]) -> str:
        copy, loops = _record(layout.Copy, fields), fields[layout.size_of(layout.Copy) // WORD :]
        extents = [x for x in loops[:: len(layout.Loop._fields)] if x != 1][::-1]
        amount = " x ".join(map(str, [*extents, copy.item_bytes]))
        source = self._place(copy.source, copy.source_offset)
        target = self._place(copy.target, copy.target_offset)
        through = f" through {_name_of(copy.convert)}" if copy.convert else ""
        return f"{amount} bytes from {source} to {target}{through}"

    def _await(self, fields: Sequence[int]) -> str:
        return f"ranks {list(fields[len(layout.Await._fields) :])}"

    def _open(self, fields: Sequence[int]) -> str:
        step = _record(layout.Open, fields)
        part = "the payload" if step.entry == layout.WHOLE_PAYLOAD else "a message"
        return f"{part} of rank {step.peer}"

    def _fold(self, fields: Sequence[int]) -> str:
        step = _record(layout.Fold, fields)
        return (
            f"{step.items * step.item_bytes} bytes from each of {step.peers} payloads to "
            f"{self._place(step.target, step.target_offset)}, with {_name_of(step.kernel)}"
        )

    _claim = _collect = _fold

    def _call(self, fields: Sequence[int]) -> str:
        return f"{_name_of(fields[0])}({', '.join(map(self._place, fields[1::2], fields[2::2]))})"

    def _test_mpi(self, fields: Sequence[int]) -> str:
        _, first, count = fields
        return f"requests {list(range(first, first + count))}"

    def _run(self, fields: Sequence[int]) -> str:
        if (name := _name_of(fields[0])) != "device.copy":
            return name
        copy = _record(device_layout.DeviceCopy, fields[1:])
        source = self._place(copy.source, copy.source_offset)
        target = self._place(copy.target, copy.target_offset)
        return f"{name} of {copy.nbytes} bytes from {source} to {target}"

    _finally = _run


def _record(kind: Any, fields: Sequence[int]) -> Any:
    return kind(*fields[: len(kind._fields)])


def _name_of(address: int) -> str:
    return loader.names.get(address) or _mpi.function_names.get(address) or hex(address)
