"""The groups of mpicoll that stand behind PyTorch's."""

from __future__ import annotations

import collections

from mpicoll._groups.process_group import ProcessGroup, Ranks, named, new_group, rank_text

_made: collections.Counter[str] = collections.Counter()


def new_private_group(label: str, ranks: Ranks) -> ProcessGroup:
    """One with a communicator of its own, since threads may have shared PyTorch's groups out.

    All members call this. Nothing but the caller keeps it alive.
    """
    stem = f"{label}[{rank_text(ranks)}]"
    group = new_group(ranks, f"{stem}#{_made[stem] + 1}")
    _made[stem] += 1
    del named[group.group_name]
    return group
