"""A lazy tensor gives its values or raises, however it is looked at."""

import inspect

import pytest

import mpicoll
from mpicoll import WORLD

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("requires_grad", [False, True])
def test_its_null_pointer_never_leaves(torch, requires_grad, size):
    from torch.utils import dlpack

    total = mpicoll.all_reduce(torch.ones(4, requires_grad=requires_grad), "sum", WORLD)
    for lazy in (total.detach(), total[1:], total):
        with pytest.raises(RuntimeError, match="data pointer"):
            dlpack.to_dlpack(lazy)
    assert dlpack.from_dlpack(dlpack.to_dlpack(total.wait().detach())).tolist() == [size] * 4
    assert dlpack.from_dlpack(total.detach()).tolist() == [size] * 4


def test_showing_a_result_with_out_completes_it(torch, size):
    out = torch.zeros(2, 3)
    kept = [mpicoll.all_reduce(torch.ones(3), "sum", WORLD, out=out[0])]
    repr(kept)
    with mpicoll.batch():
        kept.append(mpicoll.all_reduce(torch.ones(3), "sum", WORLD, out=out[1]))
        repr(kept)
    assert out.tolist() == [[size] * 3] * 2


@pytest.mark.filterwarnings("ignore")
def test_listing_its_attributes_does_not_wait(torch):
    total = mpicoll.all_reduce(torch.ones(2, 2), "sum", WORLD)
    for name in dir(total):
        try:
            inspect.isroutine(getattr(total, name))
        except (AttributeError, RuntimeError):  # as `imag` does on any real tensor
            continue
        assert not total.completed, name


def test_rank_and_size_are_traced(torch, rank, size):
    mesh = mpicoll.init_device_mesh("cpu", (-1,))

    @torch.compile(fullgraph=True, backend="eager")
    def scaled(x, group):
        group = group or WORLD
        return mpicoll.all_reduce(x, "sum", group) / group.size() * mesh.size(0) + WORLD.rank()

    assert scaled(torch.ones(2), mesh.get_group()).tolist() == [size + rank] * 2
