"""CUDA tensors, beside the same calls on the CPU. They need a CUDA build of PyTorch, and CuPy.

With a GPU the `mpi` tests run on it. The plain one runs them on the stand-in driver, where
PyTorch can copy but has no kernels, so all arithmetic here is done on the CPU.
"""

import importlib.metadata
import importlib.util
import re
import sys

import pytest

import mpicoll
from gpu import stand_in
from mpicoll import WORLD, ReduceOp, all_reduce
from tests.support import jobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch.cuda")


def on_a_gpu(test):
    return pytest.mark.usefixtures("gpu")(pytest.mark.ranks(2)(pytest.mark.mpi(test)))


@pytest.fixture
def gpu(torch, rank):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the stand-in")
    pytest.importorskip("cupy")
    torch.cuda.set_device(rank % torch.cuda.device_count())


def test_on_the_stand_in(tmp_path):
    has_both = importlib.util.find_spec("torch") and importlib.util.find_spec("cupy")
    if not has_both or importlib.metadata.version("torch").endswith("+cpu"):
        pytest.skip("needs a CUDA build of PyTorch, and CuPy")
    settings = stand_in.environment(tmp_path)
    settings["PYTHONPATH"] += f":{jobs.ROOT}"
    command = [jobs.mpiexec(), "-n", 2, *stand_in.preloading(tmp_path), sys.executable]
    command += ["-m", "mpi4py", "-m"]
    command += ["pytest", "-qx", "-p", "no:cacheprovider", "--with-mpi", "-m", "mpi", __file__]
    job = jobs.run(command, env=settings, timeout=900, cwd=jobs.ROOT)
    assert re.search(r"\b10 passed, 1 deselected", job.succeeded().stdout)


def _calls(rank):
    ring = mpicoll.init_device_mesh("cpu", (2,), periodic=True)
    rows = mpicoll.IndexMap(4, [7 - rank, 0, 0], WORLD)
    boxes = mpicoll.BoxMap(ring.block((8, 2)), (slice(1, 7), slice(rank, 2)), WORLD)
    return {
        "all_reduce": lambda x: all_reduce(x, "sum", WORLD),
        "all_gather": lambda x: mpicoll.all_gather_single(x, 1, WORLD),
        "reduce_scatter": lambda x: mpicoll.reduce_scatter_single(x, "sum", 0, WORLD),
        "all_to_all": lambda x: mpicoll.all_to_all(x, 0, 1, WORLD),
        "scan": lambda x: mpicoll.scan(x, "sum", WORLD),
        "halo_exchange": lambda x: mpicoll.halo_exchange(x, 1, ring),
        "halo_reduce": lambda x: mpicoll.halo_reduce(x, 1, ring),
        "ghost_gather": lambda x: mpicoll.ghost_gather(x, rows),
        "ghost_reduce": lambda x: mpicoll.ghost_reduce(x, x.detach()[:3], "sum", rows),
        "redistribute": lambda x: mpicoll.redistribute(x, boxes),
    }


def _values(torch, rank, *shape):
    return torch.arange(torch.Size(shape).numel() * 1.0).reshape(shape) + 10 * rank


@on_a_gpu
def test_results_and_gradients_equal_those_on_the_cpu(torch, rank):
    def outcome(call, device):
        x = _values(torch, rank, 4, 2).to(device).requires_grad_()
        result = call(x)
        assert result.device == x.device
        (gradient,) = torch.autograd.grad(result, x, _values(torch, rank, *result.shape).to(device))
        assert gradient.device == x.device
        return result.detach().cpu(), call(x.detach()).cpu(), gradient.cpu()

    calls = _calls(rank)
    if stand_in.IS_ACTIVE:  # this gradient starts from zeros, which a kernel of PyTorch's writes
        gather, x = calls.pop("ghost_gather"), _values(torch, rank, 4, 2)
        assert gather(x.cuda()).cpu().tolist() == gather(x).tolist()
    found, expected = (
        {name: outcome(call, device) for name, call in calls.items()} for device in ("cuda", "cpu")
    )
    torch.testing.assert_close(found, expected)


@on_a_gpu
def test_dtypes_layouts_and_lists(torch, rank):
    base = _values(torch, rank, 2, 3)
    for dtype in (torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.complex64):
        for view in (lambda x: x.T, lambda x: x[1, 1], lambda x: x[:0]):
            x = base.to(dtype)
            found, expected = (all_reduce(view(y), "sum", WORLD).cpu() for y in (x.cuda(), x))
            torch.testing.assert_close(found, mpicoll.wait_tensor(expected))
    pair = mpicoll.all_reduce_coalesced([base.cuda(), base.long().cuda()], "max", WORLD)
    assert [x.cpu().tolist() for x in pair] == [_values(torch, 1, 2, 3).tolist()] * 2
    scaled = all_reduce(torch.ones(1).cuda(), ReduceOp.PREMUL_SUM(torch.tensor(3.0).cuda()), WORLD)
    assert scaled.cpu().item() == 6


@on_a_gpu
def test_calls_that_pass_through_the_host(torch, rank):
    x = (torch.tensor([1.0, 2.0]) + rank).cuda()
    rows, counts = mpicoll.exchange(x, torch.tensor([1, 0]).cuda(), WORLD)
    results = [rows, counts, *mpicoll.all_reduce_loc(x, rank, "max", WORLD)]
    results.append(mpicoll.exact_sum(x, WORLD))
    assert {result.device for result in results} == {x.device}
    expected = [[2 - rank, 3 - rank], [1, 1], [2, 3], [1, 1], 8]
    assert [result.cpu().tolist() for result in results] == expected


@on_a_gpu
def test_the_input_is_read_in_the_order_of_the_current_stream(torch, dist, rank):
    source, zeros = torch.full((300,), rank + 1.0).cuda(), torch.zeros(300).cuda()
    x, y, side = zeros.clone(), zeros.clone(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        if stand_in.IS_ACTIVE:
            stand_in.delay(side.cuda_stream, 0.05)
        total = all_reduce(x.copy_(source), "sum", WORLD)
        x.copy_(zeros)
        work = dist.all_reduce(y.copy_(source), async_op=True)
        assert torch.cuda.current_stream() == side
    work.wait()
    assert total.cpu().tolist() == y.cpu().tolist() == [3] * 300


@on_a_gpu
def test_pytorch_allocates_the_results(torch, rank):
    pool = importlib.import_module("cupy").get_default_memory_pool()
    x, side = torch.ones(40_000).cuda(), torch.cuda.Stream()
    held, allocated = pool.total_bytes(), torch.cuda.memory_allocated()
    total = all_reduce(x, "sum", WORLD).wait()
    assert torch.cuda.memory_allocated() - allocated == pytest.approx(x.nbytes, abs=512)
    rows = mpicoll.exchange(x[:2], [0, 1], WORLD)[0].wait()
    assert pool.total_bytes() == held
    assert rows.untyped_storage().resizable()

    if stand_in.IS_ACTIVE:
        stand_in.delay(side.cuda_stream, 0.2)
    with torch.cuda.stream(side):
        copy = torch.empty_like(x).copy_(total)
    total.record_stream(side)
    del total
    zeros = [torch.zeros(40_000).cuda() for _ in range(3)]  # of which none may take its memory
    side.synchronize()
    assert (copy.cpu() == 2).all()
    assert not zeros[0].cpu().any()


@on_a_gpu
def test_out(torch, rank):
    u = _values(torch, rank, 4).cuda()
    ring = mpicoll.init_device_mesh("cpu", (2,), periodic=True)
    assert mpicoll.halo_exchange(u[1:-1], 1, ring, out=u).wait() is u
    assert u.cpu().tolist() == [[12, 1, 2, 11], [2, 11, 12, 1]][rank]
    all_reduce(u, "max", WORLD, out=u)  # it waits as it is dropped
    assert u.cpu().tolist() == [12, 11, 12, 11]


@on_a_gpu
def test_bad_input(torch):
    x = torch.ones(2).cuda()
    for inputs in ([x, x.cpu()], [x.cpu(), x]):
        with pytest.raises(ValueError, match="the inputs lie on cpu and cuda"):
            mpicoll.all_reduce_coalesced(inputs, "sum", WORLD)
    with pytest.raises(TypeError, match="taken as out only if the inputs lie on its device"):
        all_reduce(x.cpu(), "sum", WORLD, out=x)
    with pytest.raises(TypeError, match="never by bind"):
        mpicoll.bind(all_reduce, x, "sum", WORLD)
    assert all_reduce(x, "sum", WORLD).cpu().tolist() == [2, 2]


@on_a_gpu
def test_the_backend(torch, dist, rank):
    def outcome(device):
        def own(*shape):
            return _values(torch, rank, *shape).to(device)

        summed, sent, pieces, turned, message = own(3), own(3), [own(2), own(2)], own(4), own(2)
        dist.all_reduce(summed, async_op=True).get_future().wait()
        dist.broadcast(sent, 1)
        dist.all_gather(pieces, own(2), async_op=True).get_future().wait()
        dist.all_to_all_single(turned, own(4))
        dist.reduce(reduced := own(2), 0)
        dist.recv(message, 0) if rank else dist.send(message, 1)
        return [x.cpu() for x in (summed, sent, *pieces, turned, reduced, message)]

    torch.testing.assert_close(outcome("cuda"), outcome("cpu"))


@on_a_gpu
def test_a_string_may_give_the_devices_different_backends(torch, dist, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    has_nccl = not stand_in.IS_ACTIVE and torch.cuda.device_count() > 1
    for choice in ["cpu:gloo,cuda:mpicoll"] + ["cpu:mpicoll,cuda:nccl"] * has_nccl:
        group, x = dist.new_group(backend=choice), torch.ones(2)
        dist.all_reduce(x, group=group)
        dist.all_reduce(x := x.cuda(), group=group)
        assert x.cpu().tolist() == [4, 4]
        assert group._get_sequence_number_for_group() == 1  # which counts mpicoll's calls


@on_a_gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_in_a_graph(torch):
    step = torch.compile(lambda x: all_reduce(x, "sum", WORLD), fullgraph=True, backend="aot_eager")
    x = torch.ones(2).cuda().requires_grad_()
    (gradient,) = torch.autograd.grad(result := step(x), x, x.detach())
    assert result.device == gradient.device == x.device
    assert result.detach().cpu().tolist() == gradient.cpu().tolist() == [2, 2]
