"""Every kernel that mpicoll can ask for gives NumPy's bits."""

import re

import numpy as np
import pytest

from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._transports.placement import Grid
from mpicoll.cuda import _kernels, _work
from mpicoll.cuda._device import gpus
from mpicoll.cuda._host import grid_of
from mpicoll.cuda._work import Task
from tests.cuda.support import MOVABLE, assert_equal, on_device
from tests.support.arrays import FLOATS, HALVES, REDUCIBLE, pick, random_shape, reduced, values


@pytest.fixture
def gpu(cupy):
    with gpus[0]:
        yield gpus[0]


@pytest.fixture
def check_fold(cupy, gpu):
    def check(op, rows, expected):
        source, target = cupy.asarray(rows), cupy.empty(expected.shape, expected.dtype)
        first, stride = grid_of(source[0]), source.strides[0]
        sides = grid_of(target), first, first._replace(offset=first.offset + stride)
        kernel = _kernels.fold(op, expected.dtype, rows.dtype, rows.dtype)
        numbers = len(rows) - 1, stride, len(rows) if op == "avg" else 1
        _work.run(_work.folds(gpu, kernel, [Task(expected.shape, 0, sides)], *numbers), 0)
        got = target.get()
        if expected.dtype.kind == "c":
            return np.testing.assert_array_equal(got, expected)
        bits = f"u{got.itemsize}"
        with np.errstate(all="ignore"):
            is_nan, are_nans = expected != expected, got != got
        np.testing.assert_array_equal(got.view(bits)[~is_nan], expected.view(bits)[~is_nan])
        assert are_nans[is_nan].all()
        assert len(set(got.view(bits)[is_nan].tolist())) <= 1

    return check


@pytest.mark.parametrize("op", REDUCIBLE)
def test_every_op_and_dtype(check_fold, rng, op):
    for dtype in REDUCIBLE[op]:
        rows = values(rng, (3, 24), dtype)
        if dtype in FLOATS:
            rows[:, :3] = np.where(np.eye(3), np.nan, 1)
            rows[:, 3:7] = [[np.inf, np.inf, 2048, 6e4], [1, -np.inf, 1, 6e4], [1, 1, 1, -6e4]]
            rows[:, 7] = np.array([1, 2, 3], f"u{dtype.itemsize}").view(dtype)  # subnormals
        check_fold(op, rows, reduced(op, rows))
        if dtype in HALVES and op in ("sum", "avg"):  # these may travel as float32
            check_fold(op, rows.astype(np.float32), reduced(op, rows))


def test_zeros_and_truths(check_fold):
    for dtype in FLOATS:
        zeros = np.array([[0.0, -0.0], [-0.0, 0.0]], dtype)
        check_fold("min", zeros, np.array([-0.0, -0.0], dtype))
        check_fold("max", zeros, np.array([0.0, 0.0], dtype))
    stray = np.array([[2, 4, 0], [4, 0, 0]], np.uint8)
    check_fold("band", stray.view(bool), np.array([True, False, False]))
    for op, expected in (("land", [1, 0, 0]), ("lor", [1, 1, 0]), ("lxor", [0, 1, 0])):
        check_fold(op, stray.astype(np.int32) << 8, np.array(expected, np.int32))


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_half_precision_at_and_beside_the_midpoints(check_fold, half):
    edges = [0, 1, 0x3FF, 0x400, 0x7BFE, 0x7BFF, 0x7C00, 0x7C01, 0x7F7F, 0x7F80, 0x7F81, 0x8000]
    bits, wide = np.union1d(np.arange(0, 0xFFFF, 7), edges).astype("u2"), accumulation_dtype(half)
    with np.errstate(all="ignore"):
        exact = bits.view(half).astype(wide)
        middle = exact / 2 + (bits + 1).view(half).astype(wide) / 2
        beside = np.nextafter(middle, 0), np.nextafter(middle, middle * 2)
        floats = np.concatenate([exact, middle, *beside, np.array([65520, 3.4e38, 1e-40], wide)])
        rounded = floats.astype(half)
    check_fold("sum", bits.view(half)[None], exact)
    check_fold("sum", floats[None], rounded)


def test_copies_of_more_boxes_than_one_launch_holds(cupy, gpu, rng):
    tasks, cases = [], []
    for _ in range(150):
        host = values(rng, random_shape(rng, 1), pick(rng, MOVABLE))
        rows = rng.integers(len(host) or 1, size=len(host) * 2) if rng.random() < 0.3 else None
        expected, indices = (host, None) if rows is None else (host[rows], cupy.asarray(rows))
        source, target = on_device(rng, host), on_device(rng, np.zeros_like(expected))
        sides = grid_of(target), grid_of(source, 0 if rows is None else indices.data.ptr)
        tasks.append(Task(expected.shape, host.itemsize, sides))
        cases.append((target, expected, source, indices))
    works = _work.copies(gpu, tasks)
    assert 1 < len(works) < 10
    _work.run(works, 0)
    for target, expected, *_ in cases:
        assert_equal(target, expected)


def test_offsets_beyond_32_bits(cupy, gpu):
    far, ends = cupy.empty(2**32 + 9, np.uint8), cupy.asarray(np.array([3, 4], np.uint8))
    task = Task((2,), 1, (Grid(0, far.data.ptr, (2**32 + 8,)), grid_of(ends)))
    _work.run(_work.copies(gpu, [task]), 0)
    assert (far[:1].tolist(), far[-1:].tolist()) == ([3], [4])
    del far
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("architecture", ["75", "80", "90", "100"])
def test_they_compile_to_machine_code_and_do_not_approximate(cupy, gpu, monkeypatch, architecture):
    half, pair = np.dtype("f2"), np.dtype("c8")
    folds = _kernels.fold("avg", half, half, half), _kernels.fold("product", pair, pair, pair)
    compiler = cupy.cuda.compiler
    for kernel in (_kernels.COPY, _kernels.sorting(np.dtype("i4")), *folds):
        images = {}
        for form, target in (("cubin", "sm"), ("ptx", "compute")):
            chosen = f"-arch={target}_{architecture}", form
            monkeypatch.setattr(compiler, "_get_arch_for_options_for_nvrtc", lambda _, x=chosen: x)
            images[form] = kernel.compiled()
        assert images["cubin"].startswith(b"\x7fELF")
        assert not re.search(rb"\.(ftz|approx|full|local)\b|fma\.", images["ptx"])
