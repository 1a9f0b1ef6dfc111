"""A random program, which all ranks draw from one seed and check against NumPy."""

import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import mpicoll
from mpicoll import WORLD, _tuning
from tests.random_programs import calls
from tests.random_programs.calls import Place
from tests.support.arrays import assert_same, pick

#: Every size at which a call changes its way, and the room in a slot's header and an envelope.
_THRESHOLDS = sorted(
    {24, 112, 216}
    | {value for name, value in vars(_tuning).items() if name.endswith("_BYTES") and value <= 2**23}
)


def _draw_scale(rng):
    """A length that brings a call near a threshold, mostly one of the small ones."""
    weights = 1 / np.sqrt(np.maximum(_THRESHOLDS, 2**15))
    threshold = rng.choice(_THRESHOLDS, p=weights / weights.sum())
    bytes_per_length = pick(rng, [8, 24, 48, 48, 96]) if threshold < 2**20 else 48
    return (
        1
        if rng.random() < 0.3
        else max(int(threshold // bytes_per_length + rng.integers(-1, 2)), 2)
    )


def _place(group, form=None):
    return Place(group if form is None else form, group.rank(), group.size())


class Groups:
    """Those of one thread. They overlap, and some hold only part of the world."""

    def __init__(self, name):
        rank, size = WORLD.rank(), WORLD.size()
        own = mpicoll.new_group(range(size), name=f"{name} world")
        backwards = mpicoll.new_group(range(size)[::-1], name=f"{name} backwards")
        comm = own.comm.Dup()
        self.ring = mpicoll.init_device_mesh("cpu", (size,), periodic=True, comm=comm.Dup())
        self.line = mpicoll.init_device_mesh("cpu", (size,), comm=comm.Dup())
        self.places = [
            *(_place(own), _place(backwards, backwards.group_name), Place(comm, rank, size)),
            *(_place(mpicoll.split(color, own)) for color in (rank % 2, rank // 2)),
        ]
        mpicoll.barrier(comm)
        self.ghosts = calls.Ghosts(np.random.default_rng(0), self.places[1])

    def draw_call(self, rng):
        # Groups of different sizes draw different amounts, so each call has its own generator.
        scale, name, own_rng = _draw_scale(rng), pick(rng, calls.NAMES), rng.spawn(1)[0]
        if name in calls.ON_A_MESH:
            return calls.ON_A_MESH[name](own_rng, pick(rng, [self.ring, self.line]), scale)
        if name in calls.ON_GHOSTS:
            return calls.ON_GHOSTS[name](self.ghosts, own_rng, scale)
        return calls.ON_ANY_GROUP[name](own_rng, pick(rng, self.places), scale)


@functools.cache
def _groups(name):
    return Groups(name)


class _Thread:
    """Choices that the ranks must share come from `rng`, and all others from `own_rng`."""

    def __init__(self, groups, rng, own_rng):
        self._groups, self._rng, self._own_rng = groups, rng, own_rng
        self._unchecked = []

    def run(self, steps):
        rng, own_rng = self._rng, self._own_rng
        for step in range(steps):
            if own_rng.random() < 0.1:
                time.sleep(own_rng.choice([0.0002, 0.002, 0.02]))  # a late peer
            is_batch = rng.random() < 0.2
            with mpicoll.batch() if is_batch else contextlib.nullcontext():
                config = mpicoll.Config(pick(rng, ["auto", "auto", "mpi"]), rng.random() < 0.8)
                for _ in range(rng.integers(2, 7) if is_batch else 1):
                    tag = pick(rng, ["", f"step {step}"])
                    self._start(self._groups.draw_call(rng), is_batch, tag=tag, config=config)
            while self._unchecked and own_rng.random() < 0.5:
                self._check(self._unchecked.pop(own_rng.integers(len(self._unchecked))))
            if own_rng.random() < 0.1:
                mpicoll.progress()
        while self._unchecked:
            self._check(self._unchecked.pop())

    def _start(self, call, is_batch, **options):
        own_rng, outs = self._own_rng, None
        has_out, is_bound = own_rng.random() < 0.3, self._rng.random() < 0.2 and not is_batch
        if call.takes_out and has_out and all(x.shape != (0,) for x in call.expected):
            outs = [np.zeros_like(x, order=pick(own_rng, "CF")) for x in call.expected]
            options["out"] = outs if call.is_list else outs[0]
        if is_bound and call.takes_out:
            bound = call.make(bound=True, **options)
            for _ in range(2):
                results = bound()
            bound.start()
            if outs is None:  # an earlier result that is held must not change
                self._unchecked.append((call, lambda: results, None))
            wait = bound.wait
        else:
            lazy = call.make(**options)
            wait = lambda: lazy  # noqa: E731
        for array in call.inputs if options["config"].copy_input else ():
            if array.flags.writeable:
                array[...] = np.zeros((), array.dtype)
        if own_rng.random() < 0.9:  # or else it is never awaited
            self._unchecked.append((call, wait, outs))

    def _check(self, entry):
        call, wait, outs = entry
        results = wait() if call.is_list else [wait()]
        for got in (results, outs or results):
            for result, expected in zip(got, call.expected, strict=True):
                assert_same(result, expected)


def run(seed, steps):
    """One program in three has two threads, each with groups of its own."""
    names = ["first", "second"][: 1 + (seed % 3 == 0)]
    threads = [
        _Thread(
            _groups(name),
            np.random.default_rng([seed, number]),
            np.random.default_rng([seed, number, WORLD.rank() + 1]),
        )
        for number, name in enumerate(names)
    ]
    with ThreadPoolExecutor(1) as pool:
        others = [pool.submit(thread.run, steps) for thread in threads[1:]]
        threads[0].run(steps)
        for other in others:
            other.result()
