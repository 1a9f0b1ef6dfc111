"""The lazy results of real calls: numbers, buffers, and signal handlers that read them."""

import collections
import signal
import sys

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, AsyncCollectiveTensor, all_reduce, broadcast
from mpicoll._arrays.lazy import Afterwards, lazy_result


@pytest.mark.mpi
def test_a_number_is_never_changed_in_place():
    dt = t = all_reduce(np.float32(0.5), "min", WORLD)
    for _ in range(3):
        t += dt
    assert (float(dt), float(t)) == (0.5, 2.0)
    assert (t.wait().dtype, t.wait().shape) == (np.float32, ())
    count = half = all_reduce(3, "max", WORLD)
    half /= 2
    assert (int(count), half) == (3, 1.5)


@pytest.mark.mpi
def test_an_array_and_the_callers_out_are_changed_in_place():
    out, array = np.zeros(()), all_reduce([1.0, 2.0], "max", WORLD)
    number, cell = all_reduce(1.0, "max", WORLD, out=out), array[1, ...]
    number += 1
    cell += 1
    assert (out, array.tolist()) == (2.0, [1.0, 3.0])


@pytest.mark.mpi
def test_a_function_of_both_kinds_of_result():
    both = [broadcast([1], 0, WORLD), broadcast([2], 0, WORLD, out=np.zeros(1, int))]
    assert np.stack(collections.deque(both)).tolist() == [[1], [2]]


@pytest.mark.mpi
@pytest.mark.parametrize("dtype", ["f8", "f8,i4", "S4", "U1", ">f8", "g"])
def test_mpi4py_takes_it_or_says_to_wait(dtype, comm):
    from mpi4py import MPI

    plain, received = np.ones(3, dtype), np.zeros(3, dtype)
    result = broadcast(plain, 0, WORLD)
    assert np.asarray(result).dtype == plain.dtype
    if dtype != "f8" and sys.version_info < (3, 12):
        with pytest.raises(BufferError, match=r"pass x\.wait\(\)"):
            MPI.COMM_SELF.Bcast([result, MPI.BYTE])
        result = result.wait()
    comm.Sendrecv([result, MPI.BYTE], comm.rank, recvbuf=[received, MPI.BYTE], source=comm.rank)
    np.testing.assert_array_equal(received, plain)


def test_wait_tensors_refuses_a_dict():
    results = {"mass": AsyncCollectiveTensor([1.0])}
    with pytest.raises(TypeError, match=r"not a dict; pass its values\(\)"):
        mpicoll.wait_tensors(results)
    assert mpicoll.wait_tensors(results.values()) == [[1.0]]


@pytest.mark.parametrize("interrupts_at", [0, 1, 2])
def test_a_handler_reads_a_result_during_its_local_step(interrupts_at):
    array, seen, raised = np.zeros(2), [], []

    def step(values):
        for at in range(3):
            if at == interrupts_at and not raised:
                raised.append(at)
                signal.raise_signal(signal.SIGALRM)
            array[at : at + 1] = values[at : at + 1]

    def handler(*_):
        if len(raised) > 1:
            raise TimeoutError("the handler is stuck")
        raised.append("alarm")
        signal.alarm(10)
        seen.append(result.tolist())

    result = lazy_result(array, Afterwards(AsyncCollectiveTensor([1.0, 2.0]), step))
    earlier = signal.signal(signal.SIGALRM, handler)
    try:
        assert [result.tolist()] == seen == [[1.0, 2.0]]
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, earlier)
