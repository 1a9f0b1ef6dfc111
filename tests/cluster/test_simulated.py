"""Planning on large simulated groups. Memory stands for time, since it suits any machine."""

import pytest

from tests.cluster import simulated

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(1)]


def bytes_to_plan(name, size):
    return simulated.cost_of(simulated.calls_on(simulated.group_of(size))[name]).first_bytes


@pytest.mark.parametrize(
    "name", ["all_reduce", "shift", "redistribute", "exchange among neighbours"]
)
def test_a_plan_does_not_grow_with_the_group(name):
    assert bytes_to_plan(name, 100_000) < 1.5 * bytes_to_plan(name, 1000)


def test_a_dense_exchange_on_10_000_ranks():
    assert bytes_to_plan("exchange", 10_000) < 2**20
