"""A user's program on tensors, which is marked up as with_numpy.py is."""

from typing import assert_type

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import mpicoll
from mpicoll import WORLD


def mistakes(x: Tensor) -> None:
    total = mpicoll.all_reduce(x, "sum", WORLD)
    total.detatch()  # type: ignore[attr-defined]
    mpicoll.all_reduce(x, "summ", WORLD)  # type: ignore
    _array: np.ndarray = total.wait()  # type: ignore[assignment]


def a_lazy_result_is_a_tensor(x: Tensor) -> Tensor:
    total = mpicoll.all_reduce(x, "sum", WORLD)
    assert_type(total.wait(), Tensor)
    assert_type(mpicoll.wait_tensor(total), Tensor)
    assert_type(x - total, Tensor)
    assert_type(total.sum(0), Tensor)
    assert_type(total.to("cpu").detach(), Tensor)
    assert_type(torch.stack([total, x]), Tensor)
    _lazy: mpicoll.AsyncCollectiveTensor[Tensor] = total
    return mpicoll.all_gather_single(total, 0, WORLD)


def other_results(x: Tensor, weights: torch.nn.Parameter) -> None:
    assert_type(mpicoll.broadcast(weights, 0, WORLD).wait(), Tensor)
    assert_type(mpicoll.exact_sum(x, WORLD).wait(), Tensor)
    assert_type(mpicoll.all_reduce_loc(x, 0, "max", WORLD)[1].wait(), Tensor)
    assert_type(mpicoll.exchange([x, x], x, WORLD)[0][1].wait(), Tensor)
    assert_type(mpicoll.wait_tensors(mpicoll.all_reduce_coalesced([x], "sum", WORLD)), list[Tensor])
    assert_type(mpicoll.bind(mpicoll.all_reduce, x, "sum", WORLD, out=x)(), Tensor)


def their_groups_and_ops(x: Tensor, group: dist.ProcessGroup, mesh: DeviceMesh) -> None:
    mpicoll.all_reduce(x, dist.ReduceOp.SUM, group)
    mpicoll.all_reduce(x, dist.ReduceOp(dist.ReduceOp.MAX), (mesh, 0))
    mpicoll.halo_exchange(x, 1, mesh)
