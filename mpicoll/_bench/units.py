"""Sizes and times as people write them."""

from __future__ import annotations

import re

_PREFIXES = ("", "K", "M", "G")


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+) *(?:([KMG])(?:iB)?|B)?", text.strip(), re.IGNORECASE)
    if not match or not int(match[1]):
        raise ValueError(f"{text!r} is no size; write a positive one like 8, 64KiB or 16MiB")
    return int(match[1]) << 10 * _PREFIXES.index((match[2] or "").upper())


def size_text(nbytes: int) -> str:
    for power in (3, 2, 1):
        if nbytes % (1 << 10 * power) == 0:
            return f"{nbytes >> 10 * power} {_PREFIXES[power]}iB"
    return f"{nbytes} B"


def time_text(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
