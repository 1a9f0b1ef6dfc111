"""Each kind of message has MPI tags of its own."""

import time

import numpy as np
import pytest

import mpicoll
from mpicoll import _tuning
from mpicoll._native.layout import OPERATION_PLACES, TAGGED_CALLS
from mpicoll._transports import tags


def test_no_two_kinds_share_a_tag():
    kinds = {name: x for name, x in vars(tags).items() if name.isupper() and name != "TAGGED_CALLS"}
    by_length, _ = kinds.pop("DATA_BY_LENGTH"), kinds.pop("LENGTH_CLASSES")
    first, count = kinds.pop("FIRST_CREATION"), kinds.pop("CREATIONS")
    used = [*range(first, first + count)]
    for kind in kinds.values():
        used += kind if isinstance(kind, range) else [kind]
    assert len(set(used)) == len(used)
    assert set(used) <= set(range(32_768))  # all that MPI promises
    assert by_length.start > max(used)


def test_pending_calls_never_share_a_tag():
    assert len(tags.DATA) == len(tags.GREETINGS) == len(tags.BUNDLES) == TAGGED_CALLS
    assert TAGGED_CALLS >= OPERATION_PLACES


@pytest.mark.mpi
@pytest.mark.several_nodes
def test_a_long_gather_beside_greetings_as_the_tags_wrap(monkeypatch, rank, size):
    """Beyond the largest count, the leaders gather with point-to-point messages."""
    monkeypatch.setattr(_tuning, "MAX_COUNT", 1 << 16)
    group, x = mpicoll.new_group(range(size), name="tags wrap"), np.full(10_000, rank)
    for _ in range(TAGGED_CALLS - 2):
        mpicoll.shift(0, 0, group)
    for _ in range(3):
        time.sleep(0.02 * bool(rank))
        gathered = mpicoll.all_gather_single(x, 0, group)
        time.sleep(0.02 * bool(rank))
        assert mpicoll.all_reduce(1, "sum", group) == size
        assert (gathered == np.arange(size).repeat(x.size)).all()
