"""Seeded random programs that mix every collective and every way to make and await a call."""

import os
import time

import pytest

import mpicoll
from tests.random_programs import program

pytestmark = [pytest.mark.mpi, pytest.mark.every_world]


def test_random_programs():
    """TEST_SECONDS makes it go on for so long, from the seed TEST_SEED."""
    first = seed = int(os.environ.get("TEST_SEED", "0"))
    end = time.monotonic() + float(os.environ.get("TEST_SECONDS", "0"))
    while seed < first + 4 or mpicoll.all_reduce(time.monotonic() < end, "land", mpicoll.WORLD):
        try:
            program.run(seed, steps=30)
        except Exception as error:
            error.add_note(f"repeat it with TEST_SEED={seed}")
            raise
        seed += 1
    print(f"{seed - first} programs")
