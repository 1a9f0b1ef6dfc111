"""Lists of ranks, as messages and histories write them."""

from __future__ import annotations

from collections.abc import Iterable

_MOST_RUNS = 32  # a message must stay readable with thousands of ranks


def format_ranks(ranks: Iterable[int]) -> str:
    """In the order given, with runs shortened: "0-3,7"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank > 0 and rank == runs[-1][1] + 1:  # a dash is also a minus
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(
        f"{first}-{last}" if last > first + 1 else ",".join(map(str, range(first, last + 1)))
        for first, last in runs
    )


def name_world_ranks(ranks: Iterable[int]) -> str:
    listed = list(ranks)
    runs = format_ranks(listed).split(",")
    if len(runs) > _MOST_RUNS:
        return f"ranks {','.join(runs[:_MOST_RUNS])},... ({len(listed)} in all)"
    return f"{'rank' if len(listed) == 1 else 'ranks'} {','.join(runs)}"
