"""Results in the caller's arrays."""

import gc
import tempfile

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, _tuning, all_reduce
from tests.collectives import definitions
from tests.collectives.definitions import Ranks
from tests.support import arrays
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi
DRAWS = [draw for draw in definitions.DEFINITIONS if draw is not definitions.exchange]
each_collective = pytest.mark.parametrize("draw", DRAWS, ids=lambda draw: draw.__name__)
_WRITABLE = [layout for name, layout in arrays.LAYOUTS.items() if name != "read-only"]


def some_out(rng, like, rank):
    return _WRITABLE[(rng.integers(len(_WRITABLE)) + rank) % len(_WRITABLE)](np.zeros_like(like))


def overlapping(rng, own, like):
    """The input and an output in one buffer, from its start or at a distance."""
    shift = arrays.pick(rng, (0, 0, 1, 2)) * own.itemsize
    memory = np.zeros(max(own.nbytes, like.nbytes) + shift + 1, np.uint8)
    offsets = (0, shift) if rng.random() < 0.5 else (shift, 0)
    x = np.ndarray(own.shape, own.dtype, memory, offsets[0])
    x[...] = own
    order = arrays.pick(rng, "CCF")
    return x, np.ndarray(like.shape, like.dtype, memory, offsets[1], order=order)


@each_collective
@pytest.mark.parametrize("copy_input", [True, False])
def test_any_strides_and_any_overlap(draw, copy_input, rng, rank, size, transport):
    config = mpicoll.Config(transport, copy_input)
    for scale in (*[1] * (10 if size <= 4 else 3), 3000):
        trial = draw(rng, Ranks(rank, size, scale, may_block=False))
        apart = trial.own, some_out(rng, trial.expected, rank)
        for own, out in (apart, overlapping(rng, trial.own, trial.expected)):
            assert trial.call(own, WORLD, out=out, config=config).wait() is out
            assert_same(out, trial.expected)


@each_collective
def test_with_lengths_that_change(draw, monkeypatch, rng, rank, size, config):
    monkeypatch.setattr(_tuning, "FIXED_VARIANTS", 0)
    group = mpicoll.new_group(range(size), name="operands")
    for seed in rng.integers(2**32, size=4):
        for scale in (2, 3, 40, 41):
            trial = draw(np.random.default_rng(seed), Ranks(rank, size, scale, may_block=False))
            own, out = overlapping(rng, trial.own, trial.expected)
            trial.call(own, group, out=out, config=config)
            assert_same(out, trial.expected)


def test_results_dropped_in_a_batch_are_there_at_its_end(rng, rank, size, config):
    trials = [draw(rng, Ranks(rank, size, may_block=False)) for draw in DRAWS * 5]
    outs = [some_out(rng, trial.expected, rank) for trial in trials]
    with mpicoll.batch():
        plain = all_reduce(np.ones(2), "sum", WORLD, config=config)
        for trial, out in zip(trials, outs, strict=True):
            trial.call(trial.own, WORLD, out=out, config=config)
    for trial, out in zip(trials, outs, strict=True):
        assert_same(out, trial.expected)
    assert plain.tolist() == [size, size]


@pytest.mark.parametrize("n", [3, 20_000])
def test_in_place_on_a_piece_and_with_a_factor(n, rank, size, config):
    whole = np.zeros((size, n))
    whole[rank] = rank + 1
    mpicoll.all_gather_single(whole[rank : rank + 1], 0, WORLD, out=whole, config=config)
    assert_same(whole, np.arange(1.0, size + 1)[:, None].repeat(n, 1))
    own = whole[rank : rank + 1]
    mpicoll.reduce_scatter_single(whole, "sum", 0, WORLD, out=own, config=config)
    assert (own == size * (rank + 1)).all()
    x = np.ones(n)
    all_reduce(x, mpicoll.ReduceOp.PREMUL_SUM(3.0), WORLD, out=x, config=config)
    assert (x == 3 * size).all()


@pytest.mark.parametrize("in_batch", [False, True])
def test_lists_whose_outputs_are_each_others_inputs(in_batch, size, config):
    a, b, c = np.full(4, 1.0), np.full(4, 2.0), np.full(4, 3, np.int64)
    inputs, outs = [a, b, c], [b, c.view(np.float64), a.view(np.int64)]
    with mpicoll.batch() if in_batch else np.errstate():
        results = mpicoll.all_reduce_coalesced(inputs, "sum", WORLD, out=outs, config=config)
    assert all(result.wait() is out for result, out in zip(results, outs, strict=True))
    assert [out[0] for out in outs] == [size, 2 * size, 3 * size]


def test_calls_with_kernels_of_their_own(rank, size, config):
    table, where = np.zeros((3, 2)), np.zeros(3, np.int64)
    mpicoll.exact_sum(np.ones((2, 3)), WORLD, axis=0, out=table[:, 0], config=config)
    outs = table[:, 1], where
    mpicoll.all_reduce_loc([0.5, rank, -rank], rank, "max", WORLD, out=outs, config=config)
    assert table.T.tolist() == [[2 * size] * 3, [0.5, size - 1, 0]]
    assert where.tolist() == [0, size - 1, 0]


def test_a_subclass_comes_back_itself(size):
    with tempfile.TemporaryFile() as file:
        out = np.memmap(file, np.float64, "w+", shape=2)
    assert all_reduce([1.0, 2.0], "sum", WORLD, out=out).wait() is out
    assert out.tolist() == [size, 2 * size]


@pytest.mark.ranks(2)
def test_a_view_keeps_the_result_from_waiting(rank, config, comm):
    out = np.zeros(2)
    if rank:
        comm.Barrier()
    view = all_reduce(np.ones(2), "sum", WORLD, out=out, config=config)[:1]
    if not rank:
        gc.collect()
        comm.Barrier()
    del view
    assert out.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("out", "kind", "text"),
    [
        (np.zeros(4), ValueError, r"out has shape \(4,\), but must have the result's, \(3,\)"),
        (
            np.zeros(3, "f4"),
            TypeError,
            "out has dtype float32, but must have the result's, float64",
        ),
        (np.zeros(3, ">f8"), TypeError, "out has dtype >f8"),
        ([0.0] * 3, TypeError, "out is a builtins.list"),
        ((np.zeros(3),), TypeError, "out is a builtins.tuple"),
        (False, TypeError, "out is a builtins.bool"),
        (np.broadcast_to(0.0, 3), ValueError, "out is read-only"),
        (np.ndarray(3, float, np.zeros(1), 0, (0,)), ValueError, "cells coincide"),
        (np.ma.zeros(3), TypeError, "out is a masked array"),
    ],
)
def test_a_bad_out_is_refused_before_anything_is_sent(out, kind, text, rank, size):
    if rank == 0:
        with pytest.raises(kind, match=text):
            all_reduce(np.ones(3), "sum", WORLD, out=out)
    assert all_reduce(1, "sum", WORLD) == size


def test_an_out_is_refused_just_if_its_cells_coincide(rng, size):
    """So many layouts of one call also meet the plans whose strides are operands."""
    refusals = 0
    for _ in range(300):
        shape, strides = rng.integers(0, 4, 3) + rng.integers(2), 2 * rng.integers(-12, 13, 3)
        out = np.ndarray(shape, "i4", np.zeros(512, "u1"), 256, strides)
        starts = np.sort(strides @ np.indices(shape).reshape(3, -1))
        values = np.arange(out.size, dtype="i4").reshape(shape)
        if np.any(np.diff(starts) < out.itemsize):
            refusals += 1
            with pytest.raises(ValueError, match="cells coincide"):
                all_reduce(values, "sum", WORLD, out=out)
        else:
            assert_same(all_reduce(values, "sum", WORLD, out=out).wait(), size * values)
    assert 50 < refusals < 250


def test_bad_lists_and_unknown_shapes_are_refused(size):
    x = np.ones(3)
    for outs, text in (([x], "out has 1 arrays"), ([], "out has 0 arrays"), ([x, x], "twice")):
        with pytest.raises(ValueError, match=text):
            mpicoll.all_reduce_coalesced([x, x], "sum", WORLD, out=outs)
    with pytest.raises(ValueError, match="sizes='auto' goes with neither"):
        mpicoll.all_gather_single(x, 0, WORLD, sizes="auto", out=np.ones(3 * size))


@pytest.mark.ranks(2)
def test_tensors(rank):
    torch = pytest.importorskip("torch")
    out = torch.zeros(2, 3).T
    assert all_reduce(torch.ones(3, 2), "sum", WORLD, out=out).wait() is out
    assert all_reduce(torch.ones(3, 2), "sum", WORLD, out=out).wait(stream=None) is out
    assert all_reduce(torch.ones(1), "sum", WORLD).wait(stream=None) == 2
    all_reduce(out, "sum", WORLD, out=out)
    assert out.tolist() == [[4, 4]] * 3
    bound = mpicoll.bind(all_reduce, out, "sum", WORLD)
    out += 1
    assert bound().tolist() == [[10, 10]] * 3
    leaf = torch.ones(3, 2, requires_grad=True)
    for x, target in ((leaf, out), (out, leaf)):
        with pytest.raises(TypeError, match="requires"):
            all_reduce(x, "sum", WORLD, out=target)
    for x, target in ((out.numpy(), out), (out, out.numpy())):
        with pytest.raises(TypeError, match="input's library"):
            all_reduce(x, "sum", WORLD, out=target)


@pytest.mark.ranks(2)
@pytest.mark.one_node
@pytest.mark.parametrize("in_place_on", [(0,), (0, 1)], ids=["one", "both"])
@pytest.mark.parametrize("op", ["sum", "avg"])
def test_a_streamed_all_reduce_in_place(op, in_place_on, rank):
    ramp = np.arange(_tuning.STREAMING_BYTES // 8 + 3.0)
    x = ramp * (1 + 2 * rank)
    total = all_reduce(x, op, WORLD, out=x if rank in in_place_on else None).wait()
    assert_same(total, ramp * (4 if op == "sum" else 2))
