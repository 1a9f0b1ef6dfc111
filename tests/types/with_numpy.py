"""A user's program, which mypy reads and nobody runs.

Each mistake has an `ignore`. Under `--strict`, mypy objects to an `ignore` that it does not need,
so a mistake that goes unreported fails the test too. Those of overloaded calls name no error code,
since it depends on how close mypy finds the nearest overload.
"""

from typing import Any, assert_type

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import mpicoll
from mpicoll import WORLD, AsyncCollectiveTensor, BoundCall

Floats = NDArray[np.float32]
Lazy = AsyncCollectiveTensor[Floats]
LazyOfAnyDtype = AsyncCollectiveTensor[NDArray[Any]]


def mistakes(x: Floats, mesh: mpicoll.DeviceMesh) -> None:
    total = mpicoll.all_reduce(x, "sum", WORLD)
    total.wiat()  # type: ignore[attr-defined]
    total.wait().summ()  # type: ignore[attr-defined]
    total[1:].summ()  # type: ignore[attr-defined]
    (total + 1).summ()  # type: ignore[attr-defined]
    total.get()  # type: ignore[misc]
    mesh.get_rnak()  # type: ignore[attr-defined]
    mpicoll.all_redcue(x, "sum", WORLD)  # type: ignore[attr-defined]

    mpicoll.all_reduce(x, "summ", WORLD)  # type: ignore
    mpicoll.all_reduce_loc(x, 0, "sum", WORLD)  # type: ignore
    mpicoll.halo_exchange(x, 1, mesh, mode="egde")  # type: ignore
    mpicoll.all_gather_single(x, 0, WORLD, sizes="atuo")  # type: ignore
    mpicoll.Config(transport="smh")  # type: ignore[arg-type]
    mpicoll.all_reduce(x, "sum", 3)  # type: ignore
    mpicoll.all_reduce({"x": x}, "sum", WORLD)  # type: ignore

    mpicoll.bind(mpicoll.all_reduce, x, "summ", WORLD)  # type: ignore
    mpicoll.bind(mpicoll.halo_exchange, x, 1, mesh, mode="egde")  # type: ignore
    mpicoll.bind(mpicoll.all_reduce, 1.0, "sum", WORLD)  # type: ignore

    _text: str = total.wait()  # type: ignore[assignment]
    _not_awaited: Floats = total  # type: ignore[assignment]
    _other_dtype: NDArray[np.int64] = total.wait()  # type: ignore[assignment]
    _only_on_root: list[str] = mpicoll.gather_object("a", 0, WORLD)  # type: ignore[assignment]


def collectives(
    x: Floats, mesh: mpicoll.DeviceMesh, rows: mpicoll.IndexMap, boxes: mpicoll.BoxMap
) -> None:
    assert_type(mpicoll.all_reduce(x, "sum", WORLD), Lazy)
    assert_type(mpicoll.reduce(x, MPI.MAX, 0, MPI.COMM_WORLD.Split(0)), Lazy)
    assert_type(mpicoll.scan(x, mpicoll.ReduceOp.PREMUL_SUM(0.5), [0, 1], out=x), Lazy)
    assert_type(mpicoll.reduce_scatter_single(x, "avg", 0, (mesh, "x")), Lazy)
    assert_type(mpicoll.all_gather_single(x, 0, mesh, sizes="auto"), Lazy)
    assert_type(mpicoll.all_gather_tensor(x, 0, range(2)), Lazy)
    assert_type(mpicoll.gather(x, 0, 0, WORLD, sizes=np.array([1, 2])), Lazy)
    assert_type(mpicoll.broadcast(x if WORLD.rank() else None, 1, WORLD, shape="auto"), Lazy)
    assert_type(mpicoll.scatter(x, 0, 0, WORLD), Lazy)
    assert_type(mpicoll.all_to_all(x, 0, 1, WORLD), Lazy)
    assert_type(mpicoll.all_to_all_single(x, None, None, WORLD), Lazy)
    assert_type(mpicoll.permute_tensor(x, [1, 0], WORLD), Lazy)
    assert_type(mpicoll.shift(x, 1, WORLD), Lazy)
    assert_type(mpicoll.halo_exchange(x, ((1, 2), 1), mesh, mode="edge"), Lazy)
    assert_type(mpicoll.halo_reduce(x, 1, mesh.comm), Lazy)
    assert_type(mpicoll.ghost_gather(x, rows), Lazy)
    assert_type(mpicoll.ghost_reduce(x, x, "sum", rows), Lazy)
    assert_type(mpicoll.redistribute(x, boxes), Lazy)


def other_inputs(x: Floats, flags: NDArray[np.bool_], total: Lazy) -> None:
    assert_type(mpicoll.all_reduce(flags, "lor", WORLD).wait(), NDArray[np.bool_])
    assert_type(mpicoll.all_reduce(total, "sum", WORLD), Lazy)
    assert_type(mpicoll.all_reduce(1, "sum", WORLD), LazyOfAnyDtype)
    assert_type(mpicoll.all_reduce(np.float64(1), "sum", WORLD), LazyOfAnyDtype)
    assert_type(mpicoll.all_reduce([[1.0], [2.0]], "sum", WORLD), LazyOfAnyDtype)
    assert_type(mpicoll.broadcast(None, 0, WORLD, shape="auto"), LazyOfAnyDtype)
    assert_type(AsyncCollectiveTensor(x), Lazy)


def results_with_other_dtypes(x: Floats, ids: NDArray[np.int64], mesh: mpicoll.DeviceMesh) -> None:
    assert_type(mpicoll.exact_sum(x, WORLD), LazyOfAnyDtype)
    assert_type(mpicoll.all_reduce_loc(x, ids, "min", WORLD), tuple[LazyOfAnyDtype, LazyOfAnyDtype])
    assert_type(mpicoll.exchange(x, ids, WORLD), tuple[LazyOfAnyDtype, LazyOfAnyDtype])
    assert_type(mpicoll.exchange([x, ids], ids, WORLD), tuple[list[LazyOfAnyDtype], LazyOfAnyDtype])
    assert_type(mpicoll.all_reduce_coalesced([x, ids, 1.0], "sum", WORLD), list[LazyOfAnyDtype])
    assert_type(mpicoll.all_gather_single_coalesced([x, ids], WORLD), list[LazyOfAnyDtype])
    assert_type(mpicoll.halo_exchange_coalesced((x, ids), 1, mesh), list[LazyOfAnyDtype])
    pieces = mpicoll.reduce_scatter_single_coalesced([x], "sum", [0], WORLD)
    assert_type(mpicoll.wait_tensors(pieces), list[NDArray[Any]])


def lazy_results(x: Floats, total: Lazy) -> None:
    assert_type(total.wait(timeout=1), Floats)
    assert_type(mpicoll.wait_tensor(total), Floats)
    assert_type(mpicoll.wait_tensor(x), Floats)
    assert_type(mpicoll.wait_tensor(mpicoll.exact_sum(x, WORLD)), NDArray[Any])
    assert_type(total.T[1:, ..., None].reshape(-1), Lazy)
    assert_type(total[0], Any)
    assert_type(-total, Floats)
    assert_type(total.copy(), Floats)
    assert_type(2 * total, NDArray[Any])
    assert_type(total**2, NDArray[Any])
    assert_type(total < x, NDArray[Any])
    assert_type(total.astype(int), NDArray[Any])
    total += 1
    total[0] = float(total.max()) + int(total) + len(total)
    print(x - total, np.sqrt(total), np.concatenate((x, total)))
    MPI.COMM_WORLD.Send(total, 1)


def bound_calls(x: Floats, ids: NDArray[np.int64], mesh: mpicoll.DeviceMesh) -> None:
    halo = mpicoll.bind(mpicoll.halo_exchange, x, 1, mesh, mode="keep", out=x)
    assert_type(halo, BoundCall[NDArray[Any]])
    assert_type(halo(), NDArray[Any])
    assert_type(halo.wait(), NDArray[Any])
    totals = mpicoll.bind(mpicoll.all_reduce_coalesced, [x, ids], "sum", WORLD)
    assert_type(totals(), list[NDArray[Any]])
    lowest = mpicoll.bind(mpicoll.all_reduce_loc, x, ids, "min", WORLD)
    assert_type(lowest(), tuple[NDArray[Any], NDArray[Any]])
    mpicoll.bind(mpicoll.all_gather_single, x, gather_dim=0, group=mesh, config=mpicoll.Config())
    assert_type(mpicoll.bind(mpicoll.barrier, WORLD), BoundCall[None])


def objects(name: str, on_root: list[str] | None) -> None:
    assert_type(mpicoll.broadcast_object(on_root, 0, WORLD), list[str])
    assert_type(mpicoll.broadcast_object(None, 0, WORLD), Any)
    assert_type(mpicoll.scatter_object(on_root, 0, WORLD), str)
    assert_type(mpicoll.all_gather_object(name, WORLD), list[str])
    assert_type(mpicoll.gather_object(name, 0, WORLD), list[str] | None)
    assert_type(mpicoll.all_to_all_object([name, name], WORLD), list[str])


class DeviceArray:
    """CuPy ships no types. This has the members of its array by which mpicoll's types know it."""

    __array_priority__: float
    __cuda_array_interface__: dict[str, Any]

    def squeeze(self) -> "DeviceArray":
        return self

    def __len__(self) -> int:
        return 1


def device_arrays(x: DeviceArray, untyped: Any) -> None:
    total = mpicoll.all_reduce(x, "sum", WORLD)
    assert_type(total.wait(), DeviceArray)
    assert_type(total + 1, DeviceArray)
    assert_type(total.get(), NDArray[Any])
    assert_type(mpicoll.exact_sum(total, WORLD).wait(), DeviceArray)
    assert_type(mpicoll.all_reduce_coalesced([x], "sum", WORLD)[0].wait(), DeviceArray)
    assert_type(mpicoll.bind(mpicoll.all_reduce, x, "sum", WORLD)(), DeviceArray)

    # An array of unknown type must not pass for NumPy's or PyTorch's, but its op is still checked.
    assert_type(mpicoll.all_reduce(untyped, "sum", WORLD).wait(), Any)
    assert_type(mpicoll.exact_sum(untyped, WORLD).wait(), Any)
    assert_type(mpicoll.bind(mpicoll.all_reduce, untyped, "sum", WORLD)(), Any)
    mpicoll.all_reduce(untyped, "summ", WORLD)  # type: ignore
