import copy
import io
import pickle

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float32", "complex128"]
)
def test_dtype_is_kept(torch, name, rank, config):
    dtype = getattr(torch, name)
    x = torch.tensor([[1, 0, 3], [0, rank, 5]]).to(dtype)
    total = mpicoll.all_reduce(x, "sum", WORLD, config=config)
    assert isinstance(total, torch.Tensor)
    torch.testing.assert_close(total.wait(), torch.tensor([[2, 0, 6], [0, 1, 10]]).to(dtype))


def test_float8_is_moved(torch, rank):
    x = torch.tensor([rank + 0.5]).to(torch.float8_e4m3fn)
    assert mpicoll.all_gather_single(x, 0, WORLD).float().tolist() == [0.5, 1.5]


def test_any_layout(torch, config):
    base = torch.arange(12.0).reshape(3, 4)
    z = torch.complex(base, base + 1)
    views = [base.T, base[1:, ::2], base[1].expand(2, 4), base[1, 1], base[:0], z.conj()]
    for x in (*views, z.conj().imag, base.bfloat16().T, torch.nn.Parameter(base)):
        torch.testing.assert_close(mpicoll.all_reduce(x, "sum", WORLD, config=config).wait(), 2 * x)


def test_the_input_is_captured_and_left_as_it_was(torch):
    x = torch.ones(100_000)
    total = mpicoll.all_reduce(x, "sum", WORLD)
    x.zero_()
    x.untyped_storage().resize_(0)  # as FSDP does; Tensor.numpy() would forbid it
    assert total.eq(2).all()
    with pytest.raises(ValueError, match="storage has been freed"):
        mpicoll.all_reduce(x, "sum", WORLD)


def test_views_do_not_wait_and_nothing_is_copied(torch, rank, comm):
    x = torch.arange(6.0).reshape(2, 3)
    if rank == 1:
        comm.Barrier()
    total = mpicoll.all_reduce(x, "sum", WORLD)
    view = total.T[1:].unsqueeze(0).detach()
    if rank == 0:
        assert (view.shape, view.dtype, len(total)) == ((1, 2, 2), torch.float32, 2)
        assert "not yet awaited" in repr(view)
        assert not total.is_completed()
        with pytest.raises(mpicoll.CollectiveTimeout):
            total.wait(0.01)
        comm.Barrier()
    assert view.tolist() == [[[2, 8], [4, 10]]]
    plain = mpicoll.wait_tensor(total)
    assert type(plain) is torch.Tensor
    assert view.data_ptr() == plain.data_ptr() + 4


def _saved_and_loaded(torch, x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file)


USES = {
    "arithmetic": lambda torch, x: x + 0,
    "in a list": lambda torch, x: torch.cat([x]),
    "in place": lambda torch, x: x.mul_(1),
    "out": lambda torch, x: torch.add(x, 0, out=torch.empty(2)),
    "item": lambda torch, x: [x[0].item(), float(x[1])],
    "numpy": lambda torch, x: x.numpy(),
    "asarray": lambda torch, x: np.asarray(x),
    "dlpack": lambda torch, x: np.from_dlpack(x),
    "format": lambda torch, x: [float(f"{entry:.1f}") for entry in x],
    "pickle": lambda torch, x: pickle.loads(pickle.dumps(x)),
    "save": _saved_and_loaded,
    "deepcopy": lambda torch, x: copy.deepcopy(x),
    "parameter": lambda torch, x: torch.nn.Parameter(x).detach(),
    "view as a dtype": lambda torch, x: x.view(torch.int32).view(torch.float32),
    "conjugate": lambda torch, x: -torch.view_as_complex(x).conj().imag + torch.tensor([-2, 0]),
    "collective": lambda torch, x: mpicoll.all_reduce(x, "max", [WORLD.rank()]),
    "wait of PyTorch's": lambda torch, x: torch.ops._c10d_functional.wait_tensor(x),
}


@pytest.mark.parametrize("use", USES)
def test_every_use_waits(torch, use):
    # A small result is filled only by its own wait.
    total = mpicoll.all_reduce(torch.tensor([1.0, 2.0]), "sum", WORLD)
    assert [float(value) for value in USES[use](torch, total)] == [2, 4]


def test_inference_mode(torch):
    with torch.inference_mode():
        total = mpicoll.all_reduce(torch.ones(2, 2), "sum", WORLD)
        assert total[0].tolist() == [2, 2]
    assert total[1].tolist() == [2, 2]
    earlier = mpicoll.all_reduce(torch.ones(2, 2), "sum", WORLD)
    with torch.inference_mode():
        assert earlier.reshape(4)[1:].tolist() == [2, 2, 2]


def test_calls_that_compute_on_the_host(torch, rank):
    x = torch.tensor([1.0, 2.0], dtype=torch.bfloat16) + rank
    rows, counts = mpicoll.exchange(x, torch.tensor([1, 0]), WORLD)
    value, owner = mpicoll.all_reduce_loc(x, rank, "max", WORLD)
    results = [rows, counts, value, owner, mpicoll.exact_sum(x, WORLD)]
    assert all(isinstance(result, torch.Tensor) for result in results)
    assert [r.tolist() for r in results] == [[2 - rank, 3 - rank], [1, 1], [2, 3], [1, 1], 8]


def test_pytorchs_reduce_ops(torch, premul_sum, rank):
    theirs, x = torch.distributed.ReduceOp, torch.tensor([1.0, 2.0]) + rank
    assert mpicoll.all_reduce(x, theirs.MAX, WORLD).tolist() == [2, 3]
    for op in (premul_sum(2.0), ReduceOp.PREMUL_SUM(torch.tensor(2).bfloat16())):
        assert mpicoll.all_reduce(x, op, WORLD).tolist() == [6, 10]


def test_bad_input(torch):
    x = torch.ones(2)
    for bad, complaint in (
        (x.to("meta"), r"device meta.*x\.cpu\(\)"),
        (x.to_sparse(), "must be dense"),
        (torch.empty(2, dtype=torch.bits8), "cannot be sent"),
    ):
        with pytest.raises(TypeError, match=f"all_reduce: .*{complaint}"):
            mpicoll.all_reduce(bad, "sum", WORLD)
    with pytest.raises(TypeError, match="mix array types"):
        mpicoll.all_reduce_coalesced([x, np.ones(2)], "sum", WORLD)
    with pytest.raises(IndexError, match="gather_dim=1"):
        mpicoll.all_gather_single(x, 1, WORLD)
    total = mpicoll.all_reduce(x, "sum", WORLD)
    with pytest.raises(TypeError, match="wait_tensor first"):
        total.unsqueeze_(0)
    assert total.tolist() == [2, 2]


def test_assigning_data_is_refused_for_lazy_results_alone(torch):
    from torch.testing._internal.two_tensor import TwoTensor

    parameter = torch.nn.Parameter(torch.ones(2))
    total = mpicoll.all_reduce(torch.ones(2), "max", mpicoll.WORLD)
    for target, value in ((parameter, total), (total, torch.zeros(2))):
        with pytest.raises(TypeError, match="call wait_tensor"):
            target.data = value
    parameter.data = total.wait() * 3
    assert parameter.tolist() == [3, 3]
    other = TwoTensor(torch.ones(2), torch.ones(2))
    assert torch._has_compatible_shallow_copy_type(other, other) is True


def test_autograd_notices_a_change_made_through_wait(torch):
    total = mpicoll.all_reduce(torch.ones(2), "sum", mpicoll.WORLD)
    loss = (torch.ones(2, requires_grad=True) * total).sum()
    total.wait().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_results_cross_the_boundary_of_inference_mode(torch):
    outside = mpicoll.all_reduce(torch.ones(2, 2), "max", mpicoll.WORLD)
    with torch.inference_mode():
        assert (
            outside[0].tolist() == outside.t()[0].tolist() == outside.wait()[0].tolist() == [1, 1]
        )
        inside = mpicoll.all_reduce(torch.ones(2, 2), "max", mpicoll.WORLD)
    assert inside[0].tolist() == inside.wait()[0].tolist() == [1, 1]


def test_bind_blames_the_input_that_it_cannot_follow(torch):
    for x in (torch.ones(2, requires_grad=True), torch.ones(2, dtype=torch.cfloat).conj()):
        with pytest.raises((TypeError, ValueError), match="all_reduce: the bound input is a"):
            mpicoll.bind(mpicoll.all_reduce, x, "sum", WORLD)


def test_a_tensor_on_one_rank_joins_arrays_of_unknown_sizes(torch, rank, config):
    own = torch.ones(2, dtype=torch.float64) if rank else np.zeros(1)
    for _ in range(2):  # the second call has a plan
        joined = mpicoll.all_gather_single(own, 0, WORLD, sizes="auto", config=config)
        assert joined.tolist() == [0, 1, 1]
        assert isinstance(joined, torch.Tensor) == bool(rank)
