import functools
import importlib
import itertools

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp, all_reduce
from tests.torch import rules

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.ranks(2),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    pytest.mark.filterwarnings("ignore:The .grad attribute"),  # Dynamo reads it
]


@pytest.fixture(autouse=True)
def _on_one_library(on_mpich):
    if not on_mpich:
        pytest.skip("compiling is slow, and does not depend on the MPI library")


@pytest.fixture(params=["aot_eager", "inductor"])
def backend(request):
    return request.param


@pytest.fixture
def compiled(torch):
    torch.compiler.reset()
    # A graph from PyTorch's disk cache would hide a change to the backward rules.
    # Probing for vector instructions, and a pool of compilers, would only take time.
    settings = {"fx_graph_cache": False, "cpp.vec_isa_ok": False, "compile_threads": 1}
    with importlib.import_module("torch._inductor.config").patch(settings):
        yield functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def _calls_made():
    return WORLD._channel.started


def test_every_rule_agrees_with_one_process(torch, compiled, backend, rng):
    # Compiling takes long. Inductor's way includes that of aot_eager, which gets the variants.
    repeated = ("reduce-", "reduce_scatter-"), ("min", "max", "product", "premul_sum")
    variants = ("scan-premul_sum", "halo_exchange_coalesced", "ghost_reduce-constant_rows")
    left_out = ("exchange", "scan-exclusive=False", "halo_exchange-")
    chosen = {
        name: rule
        for name, rule in rules.all_rules(torch, 2).items()
        if not (name.startswith(repeated[0]) and name.endswith(repeated[1]))
        and (name == "halo_exchange-edge" or not name.startswith(left_out))
        and (name in variants) == (backend == "aot_eager")
    }
    rules.check(torch, rng, chosen, functools.partial(compiled, backend=backend))


def test_calls_without_a_gradient(torch, compiled, rank):
    line = mpicoll.init_device_mesh("cpu", (2,))

    def step(x):
        config = mpicoll.Config(transport="mpi", copy_input=False)
        with mpicoll.batch():
            before = mpicoll.scan(x, "max", WORLD, "offsets", exclusive=True, config=config)
        return mpicoll.wait_tensors([before, mpicoll.halo_exchange(x, 1, line, fill=-1)])

    x = torch.tensor([1.0, 2.0]) + rank
    torch.testing.assert_close(compiled(step)(x), step(x))
    with pytest.raises(Exception, match="scan: this call has no gradient with reduceOp=max"):
        compiled(step)(x.requires_grad_())


def test_unused_repeated_and_constant_calls_all_run_in_order(torch, compiled, backend, rank):
    def step(x):
        all_reduce(x, "sum", WORLD, "unused")
        all_reduce(x, "sum", WORLD, "unused")
        constant = all_reduce(torch.tensor(1.0), "sum", WORLD, "constant")
        return all_reduce(x, "max", WORLD, "last") + constant

    # Rank 1 runs eagerly, so a call that was dropped, moved, or made while tracing would not match.
    step = compiled(step, backend=backend) if rank == 0 else step
    before = _calls_made()
    for _ in range(2):
        assert step(torch.tensor([1.0 + rank])).tolist() == [4]
    assert _calls_made() - before == 8
    tags = [operation.tag for operation in WORLD._channel.history][-4:]
    assert tags == ["unused", "unused", "constant", "last"]


def test_no_schedule_that_inductor_allows_reorders_the_calls(torch, compiled):
    def backwards(nodes):
        return nodes[0].scheduler.topological_sort_schedule(nodes[::-1])

    def step(x):
        return [all_reduce(x, "sum", WORLD, tag) for tag in "abc"]

    options = {"_post_fusion_custom_pass": backwards, "reorder_for_peak_memory": False}
    compiled(step, backend="inductor", options=options)(torch.ones(2))
    assert [operation.tag for operation in WORLD._channel.history][-3:] == list("abc")


def test_computation_sits_between_start_and_wait(torch, compiled, backend):
    def step(x, w):
        total = all_reduce(x, "sum", WORLD)
        return total + w @ w

    def order(action):
        with torch.profiler.profile(acc_events=True) as profile:
            result = action()
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        names = [event.name.partition("::")[2] for event in events]
        names = [name for name in names if name in ("start", "wait", "mm", "addmm")]
        return result, [name for name, _ in itertools.groupby(names)]

    step = compiled(step, backend=backend)
    x, w = torch.ones(8, 8), torch.eye(8)
    step(x, w)
    result, names = order(lambda: step(x, w))
    assert names == ["start", "mm", "wait"]
    torch.testing.assert_close(result, 2 * x + w)

    step(x.requires_grad_(), w.requires_grad_()).backward(x)
    result, names = order(lambda: step(x, w))
    assert names == ["start", "mm", "wait"]
    _, names = order(lambda: result.backward(x))
    assert (names[0], names[-1]) == ("start", "wait")
    assert len(names) > 2


def test_a_wait_stays_in_its_grad_mode_and_the_input_is_captured(torch, compiled):
    def step(x):
        own = x * 1
        total = all_reduce(own, "sum", WORLD)
        own.zero_()
        with torch.no_grad():
            scale = total.sum()
        return total * scale

    x = torch.ones(2, requires_grad=True)
    result = compiled(step)(x)
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist()) == ([8, 8], [8, 8])


def test_shapes_sizes_and_factors_may_change_without_recompiling(torch, compiled, rank):
    @compiled(dynamic=True)
    def step(x, sizes, factor):
        joined = mpicoll.all_gather_single(x, 0, WORLD, sizes=sizes)
        return all_reduce(joined, ReduceOp.PREMUL_SUM(factor), WORLD)

    for n in range(2, 6):
        sizes, factor = [n, n + 7], n + 0.5
        x = torch.ones(sizes[rank], requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=n > 2):
            result = step(x, sizes, factor)
        result.sum().backward()
        assert result.tolist() == [2 * factor] * sum(sizes)
        assert x.grad.tolist() == [4 * factor] * len(x)


def test_sizes_that_depend_on_data(torch, compiled, rank):
    @compiled
    def route(x, sent):
        received = mpicoll.all_to_all_single(sent, None, None, WORLD)
        return mpicoll.all_to_all_single(x, received.tolist(), sent.tolist(), WORLD)

    x = (torch.arange(3.0) + 10 * rank).requires_grad_()
    result = route(x, torch.tensor([[1, 2], [3, 0]][rank]))
    assert result.tolist() == [[0, 10, 11, 12], [1, 2]][rank]
    (result * (rank + 1)).sum().backward()
    assert x.grad.tolist() == [[1, 2, 2], [1, 1, 1]][rank]


def test_every_kind_of_group(torch, dist, compiled, comm, rank):
    ours = mpicoll.init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "b"))
    theirs = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "b"))
    both = [WORLD, "world", comm, [0, 1], ours, (ours, "b"), dist.group.WORLD, theirs, (theirs, 1)]
    alone = [[[0], [1]], (ours, 0), (theirs, "a"), theirs["a"], theirs.get_group("a")]

    @compiled
    def step(x, groups):
        return [all_reduce(x, "sum", group) for group in groups]

    totals = [total.item() for total in step(torch.ones(()), both + alone)]
    assert totals == [2] * len(both) + [1] * len(alone)
    swapped = (ours, ours["a"], theirs.get_group("b"), theirs.get_group("a"))
    assert [step(torch.ones(()), [group])[0] for group in swapped] == [2, 1, 2, 1]

    @compiled
    def named_inside(x):
        groups = (ours["a"], ours["b"], ours.get_group("b"), theirs["a"], theirs.get_group("b"))
        return [all_reduce(x, dist.ReduceOp.SUM, group) / WORLD.size() for group in groups]

    assert named_inside(torch.ones(())) == [0.5, 1, 1, 0.5, 1]


def test_a_compiled_model_under_ddp(torch, dist, compiled, rank):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(600, 600) for _ in range(3))

        def forward(self, x):
            for layer in self.layers:  # each fills one of DDP's buckets
                x = all_reduce(x, "avg", WORLD) + layer(x)
            return x

    def gradient(prepare):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=1)
        prepare(model)(torch.ones(1, 600) + rank).sum().backward()
        return model.module.layers[0].bias.grad

    torch.testing.assert_close(gradient(compiled(fullgraph=False)), gradient(lambda model: model))


@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # PyTorch's own
@pytest.mark.parametrize("tracer", ["export", "strict", "decomposed", "make_fx"])
def test_a_graph_traced_without_gradients_gives_them(torch, rank, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    rows = mpicoll.IndexMap(2, [2 - 2 * rank], WORLD)

    class Model(torch.nn.Module):
        def forward(self, x, y):
            first, second = mpicoll.all_reduce_coalesced([x, y], "sum", WORLD)
            return x + first * second + mpicoll.ghost_reduce(x, y[:1], "sum", rows)

    examples = torch.ones(2), torch.ones(2)
    if tracer == "make_fx":
        traced = make_fx(Model())(*examples)
    else:
        program = torch.export.export(Model(), examples, strict=tracer == "strict")
        traced = (program.run_decompositions() if tracer == "decomposed" else program).module()
    for wanted in ((True, False), (False, True), (True, True)):
        found = []
        for model in (traced, Model()):
            inputs = [torch.tensor([rank + 1.0, 5], requires_grad=each) for each in wanted]
            model(*inputs).square().sum().backward()
            found.append([x.grad.tolist() for x in inputs if x.requires_grad])
        assert found[0] == found[1]


def test_other_tracers_record_the_call_and_not_its_result(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Model(torch.nn.Module):
        def forward(self, x):
            return all_reduce(x, "sum", WORLD) + 1

    x = torch.ones(2)
    for traced in (torch.export.export(Model(), (x,)).module(), make_fx(Model())(x)):
        assert traced(5 * x).tolist() == [11, 11]


def test_lazy_results_enter_a_graph_awaited(torch, compiled, backend):
    step = compiled(lambda x: x * 3, backend=backend)
    x = torch.ones(2, requires_grad=True)
    for wait in (lambda lazy: lazy, mpicoll.wait_tensor):
        for _ in range(2):
            result = step(wait(all_reduce(x, "sum", WORLD)))
            assert result.tolist() == [6, 6]
            upstream = all_reduce(torch.ones(2), "sum", WORLD)
            assert torch.autograd.grad(result, x, upstream)[0].tolist() == [12, 12]


def test_checkpointing_and_custom_functions(torch, compiled, rank):
    from torch.utils.checkpoint import checkpoint

    class SumInBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, upstream):
            return all_reduce(upstream, "sum", WORLD)

    def layer(x):
        return all_reduce(x.sin(), "sum", WORLD).cos()

    def step(x):
        return checkpoint(layer, SumInBackward.apply(x), use_reentrant=False).sum()

    x = torch.tensor([1.0, 2.0 + rank], requires_grad=True)
    found, expected = (torch.autograd.grad(run(x), x) for run in (compiled(step), step))
    torch.testing.assert_close(found, expected)


UNTRACED = {
    "exact_sum": lambda x: mpicoll.exact_sum(x, WORLD),
    "barrier": lambda x: mpicoll.barrier(WORLD) or x,
    "auto": lambda x: mpicoll.all_gather_single(x, 0, WORLD, sizes="auto"),
    "pass a Python number": lambda x: mpicoll.shift(x, 1, WORLD, fill=x[0]),
    "only on tensors": lambda x: x * float(all_reduce(np.ones(()), "sum", WORLD)),
}


@pytest.mark.parametrize("reason", UNTRACED)
def test_what_is_not_traced_runs_eagerly_or_says_so(torch, compiled, reason):
    def step(x):
        return UNTRACED[reason](x + 1) * 2

    x = torch.ones(2)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=reason):
        compiled(step)(x)
    assert compiled(step, fullgraph=False)(x).tolist() == step(x).tolist()


def test_each_index_map_gets_its_own_graph(torch, compiled, rank):
    step = compiled(lambda x, rows: mpicoll.ghost_gather(x, rows) * 1)
    x = torch.arange(2.0) + 2 * rank
    for ghosts in ([0, 3], [2, 1], [1]):
        assert step(x, mpicoll.IndexMap(2, ghosts, WORLD)).tolist() == ghosts


def test_each_box_map_gets_its_own_graph(torch, compiled, rank):
    step = compiled(lambda x, boxes: mpicoll.redistribute(x, boxes) * 1)
    x, held = torch.arange(2.0) + 2 * rank, slice(2 * rank, 2 * rank + 2)
    for wanted in ((0, 2), (1, 3), (0, 4)):
        assert step(x, mpicoll.BoxMap(held, slice(*wanted), WORLD)).tolist() == [*range(*wanted)]


def test_wait_tensor_ends_a_collective_of_pytorchs(torch, dist, compiled, backend):
    name = dist.group.WORLD.group_name

    @compiled(backend=backend)
    def step(x):
        theirs = torch.ops._c10d_functional.all_reduce(x, "sum", name)
        return mpicoll.wait_tensors([theirs, all_reduce(x, "sum", WORLD)])

    assert [x.tolist() for x in step(torch.ones(2))] == [[2, 2]] * 2


def test_a_bad_argument_is_named_before_anything_is_sent(torch, compiled):
    before = _calls_made()
    with pytest.raises(Exception, match="gather_dim=3 is out of range"):
        compiled(lambda x: mpicoll.all_gather_single(x, 3, WORLD))(torch.ones(2))
    assert _calls_made() == before


def test_a_sub_mesh_is_not_frozen_into_the_graph(torch, compiled):
    step = compiled(lambda x, mesh: all_reduce(x, "sum", mesh["a"]) * 1)
    for shape in ((2, 1), (1, 2)):
        mesh = mpicoll.init_device_mesh("cpu", shape, mesh_dim_names=("a", "b"))
        assert step(torch.ones(1), mesh).item() == shape[0]


def test_a_fill_may_vary(torch, compiled):
    step = compiled(lambda x, fill: mpicoll.shift(x, 2, WORLD, fill=fill) * 1)
    for fill in (1, 2, 3, 0.5, 1.5):
        assert step(torch.ones(1), fill).item() == fill


def test_widths_mesh_dimensions_and_lists_of_ranks_may_vary(torch, compiled, rank):
    x, ring = torch.arange(6.0) + 10 * rank, mpicoll.init_device_mesh("cpu", (2,), periodic=True)
    mesh = mpicoll.init_device_mesh("cpu", (2, 1))
    for step, values in (
        (lambda x, width: mpicoll.halo_exchange(x, width, ring) * 1, (1, 2, 3)),
        (lambda x, width: mpicoll.halo_reduce(x, width, ring) * 1, (1, 2, 0)),
        (lambda x, dim: all_reduce(x, "sum", (mesh, dim)) * 1, (0, 1, -1)),
        (lambda x, ranks: mpicoll.all_gather_single(x, 0, ranks) * 1, ([0, 1], [1, 0])),
    ):
        traced = compiled(step)
        assert [traced(x, v).tolist() for v in values] == [step(x, v).tolist() for v in values]


def test_wrapping_a_tensor_ends_a_collective_of_pytorchs(torch, dist, compiled):
    name = dist.group.WORLD.group_name

    @compiled
    def step(x):
        return mpicoll.AsyncCollectiveTensor(torch.ops._c10d_functional.all_reduce(x, "sum", name))

    assert step(torch.ones(2)).tolist() == [2, 2]
