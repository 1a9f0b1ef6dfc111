import concurrent.futures
import copy
import datetime
import gc
import importlib
import time
from inspect import signature

import pytest

import mpicoll
from mpicoll._groups.resolve import resolve_group
from mpicoll._process import closing

pytestmark = pytest.mark.mpi
on_two, on_three, on_four = (pytest.mark.ranks(count) for count in (2, 3, 4))


@pytest.fixture
def functional(dist):
    return importlib.import_module("torch.distributed._functional_collectives")


def _all_gather(dist):
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def _reduce_scatter(dist):
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("length", [0, 5, 70_001, 2_200_000])
def test_all_reduce_in_place(torch, dist, rank, size, length):
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (rank, size, "mpicoll")
    values = torch.arange(length + 2.0) % 1000
    padded = values * (rank + 1)
    work = dist.all_reduce(padded[1:-1], async_op=True)  # between values that must stay
    while not work.is_completed():
        pass
    assert torch.equal(padded[1:-1], values[1:-1] * (size * (size + 1) // 2))
    assert padded[-1] == values[-1] * (rank + 1)


@on_three
def test_ops_and_layouts(torch, dist, premul_sum, rank):
    ops, base = dist.ReduceOp, torch.arange(6.0).reshape(2, 3)
    for op, x, expected in (
        (ops.AVG, (base + rank).bfloat16(), (base + 1).bfloat16()),
        (ops.MAX, (base + rank).T, (base + 2).T),
        (ops.PRODUCT, (base + rank)[:, 1], torch.tensor([6.0, 120.0])),
        (ops.BOR, torch.tensor(1 << rank), torch.tensor(7)),
        (ops.SUM, torch.tensor([1j * rank]), torch.tensor([3j])),
        (premul_sum(rank + 0.5), torch.ones(2), torch.full((2,), 4.5)),
        (ops.MIN, torch.nn.Parameter(base + rank).T, base.T),
    ):
        work = dist.all_reduce(x, op, async_op=True)
        while not work.is_completed():
            pass
        torch.testing.assert_close(x, expected)


def _every_call(torch, dist, group, rank, size):
    def own(*shape):
        return torch.arange(torch.Size(shape).numel() * 1.0).reshape(shape) + 100 * rank

    def blanks():
        return [torch.zeros(2, 3) for _ in range(size)]

    rows = [[(s + 2 * t) % 3 for t in range(size)] for s in range(size)]
    received, options, out = [row[rank] for row in rows], {"group": group}, {}
    dist.broadcast(out.setdefault("broadcast", own(3, 2).T), 1, **options)
    dist.broadcast(out.setdefault("large", own(70_001)), 1, **options)
    dist.reduce(reduced := own(3), 1, **options)
    out["reduce"] = reduced if rank == 1 else None
    dist.all_gather(out.setdefault("all_gather", blanks()), own(2, 3), **options)
    _all_gather(dist)(out.setdefault("single", torch.zeros(2 * size)), own(2), **options)
    whole = out["aliased"] = own(2 * size)
    _all_gather(dist)(whole, whole[2 * rank : 2 * rank + 2], **options)
    dist.gather(own(2, 3), out.setdefault("gather", blanks() if rank == 1 else None), 1, **options)
    pieces = list(own(size, 2, 3))
    out["scatter"], out["reduce_scatter"] = torch.zeros(2, 3), torch.zeros(2, 3)
    dist.scatter(out["scatter"], pieces if rank == 1 else None, 1, **options)
    dist.reduce_scatter(out["reduce_scatter"], pieces, **options)
    _reduce_scatter(dist)(out.setdefault("piece", torch.zeros(2)), own(2 * size), **options)
    dist.all_to_all_single(out.setdefault("even", torch.zeros(size, 2)), own(size, 2), **options)
    out["uneven"] = torch.zeros(sum(received), 2)
    dist.all_to_all_single(out["uneven"], own(sum(rows[rank]), 2), received, rows[rank], **options)
    objects = [None] * size
    dist.all_gather_object(objects, [rank] * rank, **options)
    out["objects"] = objects
    out["ring"] = torch.zeros(2, 3)
    for work in dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, own(2, 3), (rank + 1) % size, **options),
            dist.P2POp(dist.irecv, out["ring"], (rank - 1) % size, **options),
        ]
    ):
        work.wait()
    dist.barrier(**options)
    return out


@pytest.mark.ranks(3, 4)
def test_every_call_equals_that_of_a_gloo_group_beside_it(torch, dist, rank, size):
    gloo = dist.new_group(backend="gloo")
    assert dist.get_backend(gloo) == "gloo"
    found, expected = (_every_call(torch, dist, group, rank, size) for group in (None, gloo))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert mpicoll.all_reduce(1, "sum", gloo).tolist() == size


@on_three
def test_lists_of_unequal_tensors(torch, dist, rank, size):
    pieces = [torch.zeros(r, 2) for r in range(size)]
    dist.all_gather(pieces, torch.full((rank, 2), float(rank)))
    assert [piece.tolist() for piece in pieces] == [[[r, r]] * r for r in range(size)]
    dist.all_to_all(pieces, [torch.full((rank, 2), 10.0 * rank + r) for r in range(size)])
    assert [piece.tolist() for piece in pieces] == [[[10 * r + rank] * 2] * r for r in range(size)]


@on_three
def test_subgroups_with_and_without_this_rank(torch, dist, rank):
    unsorted = {"sort_ranks": False} if "sort_ranks" in signature(dist.new_group).parameters else {}
    backwards, order = dist.new_group([2, 1], **unsorted), [2, 1] if unsorted else [1, 2]
    gloo = dist.new_group([1, 2], backend="gloo")  # the store's rank is no member
    local = dist.new_group([0, 2], use_local_synchronization=True) if rank != 1 else None
    x = torch.tensor([rank])
    if rank:
        assert mpicoll.all_gather_single(x, 0, backwards).tolist() == order
        assert mpicoll.all_gather_single(x, 0, backwards.group_name).tolist() == order
        dist.broadcast(x, 2, backwards)
        dist.all_reduce(x, group=gloo)
    if local:
        dist.all_reduce(x, group=local)
    assert x.item() == 4


@on_two
def test_threads_may_each_use_a_group_of_the_same_ranks(torch, dist, rank):
    def count(group, step):
        x = torch.zeros(step)
        for _ in range(50):
            dist.all_reduce(x.add_(step), dist.ReduceOp.MAX, group)
        return x.tolist()

    groups = [dist.new_group(), dist.new_group()]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count, groups, (1, 2))) == [[50], [100, 100]]


@on_two
def test_send_and_recv(torch, dist, rank):
    x = torch.zeros(3, 2).T
    if rank == 0:
        dist.send(torch.arange(6.0).reshape(2, 3), 1, tag=5)
        dist.send(torch.ones(1), 1)
    else:
        assert dist.recv(x, tag=5) == 0
        assert x.tolist() == [[0, 1, 2], [3, 4, 5]]
        with pytest.raises(mpicoll.CollectiveMismatch, match="got 4 bytes for a tensor of 24"):
            dist.recv(x, 0)


@on_two
def test_a_future_completes_unaided_and_its_callbacks_keep_their_place(torch, dist, rank, comm):
    def again(future):
        x = future.value()[0]
        return dist.all_reduce(x, async_op=True).get_future().wait()[0]

    if rank == 1:
        comm.Barrier()  # so the callback runs in another thread on rank 0, and at once here
    future = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(again)
    if rank == 0:
        assert not future.done()
        comm.Barrier()
    dist.all_reduce(later := torch.full((2,), 10.0))
    assert (future.wait().tolist(), later.tolist()) == ([4, 4], [20, 20])


@on_two
@pytest.mark.parametrize("later", ["barrier", "monitored_barrier", "all_reduce"])
def test_a_blocking_call_finishes_calls_that_nobody_awaited(torch, dist, rank, later):
    outputs = [[torch.zeros(1), torch.zeros(1)] for _ in range(30)]
    for output in outputs:
        dist.all_gather(output, torch.tensor([rank + 1.0]), async_op=True)
    getattr(dist, later)(*[torch.ones(1)] * (later == "all_reduce"))
    assert torch.tensor(outputs).tolist() == [[1, 2]] * 30


@on_two
def test_a_blocking_call_reads_what_an_earlier_one_writes(torch, dist, rank):
    time.sleep(0.05 * rank)
    dist.all_reduce(x := torch.ones(2), async_op=True)
    dist.all_reduce(x)
    assert x.tolist() == [4, 4]


@on_two
def test_wait_tensor_finds_a_call_in_flight_where_pytorch_allows_it(torch, dist, functional, rank):
    count_registered = torch._C._distributed_c10d._get_work_registry_size
    before = count_registered()
    with functional.allow_inflight_collective_as_graph_input_ctx():
        for wait in (mpicoll.wait_tensor, functional.wait_tensor):
            time.sleep(0.05 * rank)
            x = torch.ones(4)
            dist.all_reduce(x[:2], async_op=True)
            dist.all_reduce(x[2:], async_op=True)
            assert wait(x).tolist() == [2] * 4
            dist.isend(x, 0) if rank else dist.irecv(x.zero_(), 1)
            assert wait(x).tolist() == [2] * 4
        dist.all_reduce(x, async_op=True).wait()
        dist.all_reduce(x)
        assert functional.all_reduce(x, "sum", dist.group.WORLD).tolist() == [16] * 4
    assert count_registered() == before


@on_two
def test_destroyed_groups_give_their_communicators_back(torch, dist, rank):
    kept, untidy = dist.new_group(), dist.new_group()
    if rank:
        dist.send(torch.zeros(1), 0, group=untidy)
        dist.destroy_process_group(kept)
    dist.destroy_process_group(untidy)
    destroyed = []
    for step in range(1, 9):
        group = dist.new_group()
        dist.all_reduce(x := torch.ones(1), group=group)
        dist.broadcast(x, 0, group=group)
        dist.send(x * step, 0, group=group) if rank else dist.recv(x, 1, group=group)
        assert x.item() == (2 if rank else 2 * step)
        destroyed.append((group.mpicoll_group._channel, group.backend._mailbox))
        dist.destroy_process_group(group)
    assert not any(channel.comm or mailbox.comm for channel, mailbox in destroyed[:5])
    assert kept.mpicoll_group._channel.comm
    with pytest.raises(mpicoll.CollectiveError, match="it has been destroyed"):
        mpicoll.barrier(group.mpicoll_group)


@on_two
def test_so_do_those_of_another_backend(torch, dist):
    group = dist.new_group(backend="gloo")
    assert mpicoll.all_reduce(torch.ones(1), "sum", group).item() == 2
    channel = resolve_group("", group)._channel
    dist.destroy_process_group(group)
    del group
    gc.collect()
    closing.retire_dropped(at_once=True)
    for number in range(3):
        mpicoll.new_group([0, 1], f"after gloo {number}")
    assert not channel.comm


@on_two
def test_a_timeout_names_the_call_and_reaches_the_future(torch, dist, rank, comm):
    group = dist.new_group(timeout=datetime.timedelta(seconds=0.05))
    if rank == 1:
        comm.Barrier()
    work = dist.all_reduce(x := torch.ones(1), group=group, async_op=True)
    if rank == 0:
        with pytest.raises(mpicoll.CollectiveTimeout, match=r"(?s)all_reduce.*test_backend\.py"):
            work.wait()
        with pytest.raises(RuntimeError, match="timed out"):
            work.get_future().wait()
        comm.Barrier()
    work.wait(datetime.timedelta(seconds=100))
    assert x.item() == 2


@on_two
def test_a_bad_output_is_refused_before_anything_is_sent(torch, dist):
    with pytest.raises(ValueError, match=r"all_gather: tensor_list has tensors of \[3, 3\]"):
        dist.all_gather([torch.ones(3), torch.ones(3)], torch.ones(2))
    for output in (torch.zeros(3), torch.zeros(4, dtype=torch.int32)):
        with pytest.raises(ValueError, match=r"must have the dtype and the number of elements"):
            _all_gather(dist)(output, torch.ones(2))
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == 2


@on_two
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
def test_pytorchs_functional_collectives(torch, dist, functional, rank):
    world = dist.group.WORLD  # the older names below are those that all releases have

    def step(library, x):
        return [
            library.all_reduce(x, "sum", world),
            library.all_gather_tensor(x, 0, world),
            library.reduce_scatter_tensor(x, "sum", 0, world),
            library.all_to_all_single(x, None, None, world),
            *library.all_reduce_coalesced([x, x[0]], "sum", world),
            *library.all_gather_into_tensor_coalesced([x, x[0]], world),
            *library.reduce_scatter_tensor_coalesced([x, x], "sum", [0, 0], world),
        ]

    def outcome(run, library):
        results = run(library, x)
        gradient = torch.autograd.grad(sum((y**2).sum() for y in results), x)
        return [y + 0 for y in (*results, *gradient, library.broadcast(x.detach(), 1, world))]

    x = (torch.arange(6.0).reshape(2, 3) + rank).requires_grad_()
    expected = outcome(step, mpicoll)
    for run in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(outcome(run, functional), expected)


@on_two
def test_waits_and_wrapping_end_a_collective_that_pytorch_started(torch, dist, functional, rank):
    def pending():  # a small result is filled only by its own wait
        name = dist.group.WORLD.group_name
        return torch.ops._c10d_functional.all_reduce(torch.ones(2, requires_grad=True), "sum", name)

    plain, wrapped = pending(), mpicoll.AsyncCollectiveTensor(pending())
    assert mpicoll.wait_tensor(plain) is plain
    assert isinstance(wrapped, torch.Tensor)
    theirs = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    ours = mpicoll.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    recognised = [
        isinstance(x, mpicoll.AsyncCollectiveTensor) for x in (wrapped, theirs, ours, plain)
    ]
    assert recognised == [True, True, True, False]
    awaited = mpicoll.wait_tensors([pending(), theirs, ours])
    assert {type(x) for x in awaited} == {torch.Tensor}
    assert [x.tolist() for x in (plain, wrapped + 0, *awaited)] == [[2, 2]] * 5
    leaf = torch.ones(2, requires_grad=True)
    (3 * mpicoll.AsyncCollectiveTensor(leaf).wait()).sum().backward()
    assert leaf.grad.tolist() == [3, 3]


@on_two
def test_each_device_has_the_backend_that_the_string_names(torch, dist, rank):
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    for choice in ("cpu:mpicoll,cuda:gloo", "cuda:gloo,cpu:mpicoll", "cuda:mpicoll,cpu:gloo"):
        group, x = dist.new_group(backend=choice), torch.ones(2)
        names = {f"{device.type}:{group._get_backend(device).name()}" for device in (cpu, cuda)}
        assert names == set(choice.split(","))
        dist.all_reduce(x, group=group)
        dist.barrier(group)
        dist.monitored_barrier(group)
        assert x.tolist() == [2, 2]
        assert group.mpicoll_group._channel.started == 2 * ("cpu:mpicoll" in choice)


@on_two
def test_an_output_that_cannot_be_written_fails_its_future(torch, dist, rank, comm):
    pieces = [torch.zeros(1).expand(2) for _ in range(2)]
    if rank == 1:
        comm.Barrier()  # so that rank 0 meets the error in the future's own thread
    future = dist.all_gather(pieces, torch.arange(2.0), async_op=True).get_future()
    if rank == 0:
        comm.Barrier()
    with pytest.raises(RuntimeError, match="single memory location"):
        future.wait()


@on_two
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_sums_and_their_misuse(torch, dist, rank):
    dense = torch.tensor([[0.0, 0.0], [1.0, 2.0], [0.0, 0.0]])
    x = (dense * rank).to_sparse(1)  # rank 0 has no entries
    dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True).get_future().wait()
    assert torch.equal(x.to_dense(), dense / 2)
    with pytest.raises(ValueError, match="must be SUM or AVG"):
        dist.all_reduce(x, dist.ReduceOp.MAX)
    with pytest.raises(mpicoll.CollectiveMismatch, match="sparse tensors differ"):
        dist.all_reduce(torch.ones(2 + rank).to_sparse())


@on_two
def test_tags_that_mpi_cannot_tell_apart_are_never_confused(torch, dist, rank, comm):
    from mpi4py import MPI

    tag = 5 + comm.Get_attr(MPI.TAG_UB)
    if rank == 0:
        dist.send(torch.ones(1), 1, tag=tag)
    else:
        with pytest.raises(mpicoll.CollectiveMismatch, match=f"got the message with tag={tag}"):
            dist.recv(torch.zeros(1), 0, tag=5)


@on_two
def test_a_monitored_barrier_names_the_late_rank_and_tells_it(dist, rank, comm):
    if rank == 1:
        comm.Barrier()
    complaint = ("Rank 1 failed to pass", "Rank 1 successfully reached")[rank]
    with pytest.raises(mpicoll.CollectiveError, match=complaint):
        dist.monitored_barrier(timeout=datetime.timedelta(seconds=0.05))
    if rank == 0:
        comm.Barrier()
    dist.monitored_barrier(timeout=datetime.timedelta(seconds=60))


@on_two
def test_the_short_forms_of_a_groups_methods(torch, dist, rank):
    group, x, pieces = dist.group.WORLD, torch.tensor([rank + 1.0]), list(torch.zeros(2, 1))
    group.allgather(pieces, x).wait()
    group.reduce(x, 1, dist.ReduceOp.SUM).wait()
    group.broadcast(x, 1).wait()
    group.allreduce([x], op=dist.ReduceOp.PRODUCT).wait()
    assert (x.item(), torch.cat(pieces).tolist()) == (9, [1, 2])


@on_two
def test_fsdp_gives_the_single_process_result(torch, dist, rank):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    whole = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    sharded, x = copy.deepcopy(whole), torch.randn(2, 3, 4)
    for module in (sharded[0], sharded):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    whole(x).square().mean().backward()
    sharded(x[rank]).square().mean().backward()
    found = [parameter.grad.full_tensor() for parameter in sharded.parameters()]
    torch.testing.assert_close(found, [parameter.grad for parameter in whole.parameters()])


@on_four
def test_dtensor_on_a_2x2_mesh_gives_the_single_process_result(torch, dist, rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def program(x, w1, w2):
        y = (x @ w1).relu() @ w2
        y.square().mean().backward()
        return y, w1.grad, w2.grad

    torch.manual_seed(0)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    whole = [torch.randn(*shape, requires_grad=True) for shape in ((7, 4), (4, 6), (6, 3))]
    placements = ([Shard(0), Replicate()], [Replicate(), Shard(1)], [Replicate(), Shard(0)])
    spread = [distribute_tensor(x, mesh, at) for x, at in zip(whole, placements, strict=True)]
    results = program(*spread)
    torch.testing.assert_close([y.full_tensor() for y in results], list(program(*whole)))
    turned = results[0].redistribute(mesh, [Shard(1), Shard(0)])
    torch.testing.assert_close(turned.full_tensor(), results[0].full_tensor())

    def members(group):
        return mpicoll.all_gather_single([rank], 0, group).tolist()

    assert members(mesh) == [0, 1, 2, 3]
    assert members((mesh, "data")) == members(mesh["data"]) == [rank % 2, rank % 2 + 2]
    with pytest.raises(TypeError, match="to_local"):
        mpicoll.all_reduce(spread[0], "sum", mesh)


@pytest.mark.ranks(2)
def test_mpicoll_calls_wait_for_the_callbacks_of_a_future(torch, dist, rank):
    dist.barrier()
    time.sleep(0.2 * rank)
    second = torch.full((2,), 10.0)
    first = dist.all_reduce(torch.ones(2), async_op=True)
    chained = first.get_future().then(lambda _: dist.all_reduce(second))
    third = mpicoll.all_reduce(torch.full((2,), 1000.0), "sum", dist.group.WORLD)
    chained.wait()
    assert (second.tolist(), third.tolist()) == ([20, 20], [2000, 2000])
