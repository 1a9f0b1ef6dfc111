"""Quoting a caller's value in an error, briefly and quickly however large it is."""

from __future__ import annotations

import reprlib
from typing import Any

_LONGEST = 200


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxlist, self.maxtuple = 3, 16, 16
        self.maxstring = self.maxother = _LONGEST // 2

    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print thousands of digits."""
        return repr(x) if x.bit_length() <= 128 else f"<an integer of {x.bit_length()} bits>"


_brief = _Brief()


def shown(value: Any) -> str:
    return clipped(_brief.repr(value))


def clipped(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."
