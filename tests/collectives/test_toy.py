"""A new collective is one file. This one is all that `reverse` needs, on every transport."""

import numpy as np
import pytest

import mpicoll
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Collective
from mpicoll._calls.describing import as_written, common_fields, same_shape
from mpicoll._model.pattern import Flow, Movement, whole
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi


def reverse(self, group, tag="", *, config=None):
    """The array of the rank at the other end of the group."""
    return entry.launch(_REVERSE, self, None, group, tag, config)


def _describe(spec, group):
    messages = {group.size() - 1 - group.rank(): [whole(spec.shape)]}
    return Movement(
        **common_fields("reverse", spec, group),
        agreed=str(spec),
        outputs=(spec,),
        flow=Flow.FEW_TO_FEW,
        sends=messages,
        receives=messages,
    )


_REVERSE = Collective(
    "reverse", as_written, _describe, same_shape, lambda shape, *_: Adjoint("reverse", (), shape)
)


def test_with_lengths_that_change(config, rank, size):
    for n in (*range(12), 5000, 100_000):
        x = np.arange(3 * n).reshape(n, 3)
        result = reverse((x + rank)[:, ::2], mpicoll.WORLD, config=config)
        assert_same(result, (x + size - 1 - rank)[:, ::2])


def test_with_numbers_in_a_batch(config, comm, rank, size):
    with mpicoll.batch():
        results = [reverse(rank + step / 2, comm, config=config) for step in range(3)]
    assert list(map(float, results)) == [size - 1 - rank + step / 2 for step in range(3)]


@pytest.mark.ranks(2)
def test_its_mismatches_are_reported(transport, rank):
    with pytest.raises(mpicoll.CollectiveMismatch, match=r"rank 1: reverse\(shape=\(2,\)"):
        reverse(np.ones(rank + 1), mpicoll.WORLD, config=mpicoll.Config(transport, check=True))


@pytest.mark.ranks(2)
def test_with_gradients(config, rank):
    torch = pytest.importorskip("torch")
    x = torch.ones(2, requires_grad=True)
    (reverse(x, mpicoll.WORLD, config=config) * (rank + 1)).sum().backward()
    assert x.grad.tolist() == [2 - rank] * 2
