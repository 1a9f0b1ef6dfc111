"""An `out` may lie anywhere over the input, also at sizes that are copied in pieces."""

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, Config
from tests.random_programs import calls
from tests.support.arrays import assert_same

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2, 3, 4)]

_LENGTH = 30_000


def view_in(memory, offset, like):
    return np.ndarray(like.shape, like.dtype, memory, offset)


@pytest.mark.parametrize("name", [x for x in calls.NAMES if x not in ("exchange", "barrier")])
def test_a_large_out_over_the_input(name, rng, transport):
    for copy_input in (True, False):
        for shift in (-4096, 0, 4096):  # in bytes, of the outs from the inputs
            while not (call := calls.on_world(name, rng, _LENGTH)).takes_out:
                pass
            room = max(x.nbytes for x in (*call.inputs, *call.expected)) + 64 & -64
            count = max(len(call.inputs), len(call.expected))
            memory = np.zeros(count * room + 3 * 4096, np.uint8)
            inputs = [view_in(memory, 4096 + at * room, x) for at, x in enumerate(call.inputs)]
            for view, values in zip(inputs, call.inputs, strict=True):
                view[...] = values
            # In a list, each result lands on the input of another array.
            outs = [
                view_in(memory, 4096 + shift + (count - 1 - at) * room, x)
                for at, x in enumerate(call.expected)
            ]
            out = None if outs[0].shape == (0,) else outs if call.is_list else outs[0]
            results = call.on(inputs)(out=out, config=Config(transport, copy_input))
            for result, expected in zip(
                results if call.is_list else [results], call.expected, strict=True
            ):
                assert_same(result, expected)


@pytest.mark.parametrize("copy_input", [True, False])
def test_large_lists_whose_outs_are_each_others_inputs(copy_input, rank, size, transport):
    fields = [np.arange(10.0 * _LENGTH) + rank + 10 * at for at in range(3)]
    expected = [size * (x - rank) + sum(range(size)) for x in fields]
    outs, config = [*fields[1:], fields[0]], Config(transport, copy_input)
    mpicoll.wait_tensors(
        mpicoll.all_reduce_coalesced(fields, "sum", WORLD, out=outs, config=config)
    )
    assert all(map(np.array_equal, outs, expected))


@pytest.mark.parametrize("length", [3, _LENGTH, 20 * _LENGTH])
@pytest.mark.parametrize("copy_input", [True, False])
def test_an_all_to_all_in_place(length, copy_input, rank, size, transport):
    """Its own part stays where it is, and the others must leave before they are overwritten."""
    everyone = np.arange(size * size * length).reshape(size, size, length)
    x, config = everyone[rank].copy(), Config(transport, copy_input)
    mpicoll.all_to_all_single(x, None, None, WORLD, out=x, config=config).wait()
    assert_same(x, everyone[:, rank])
