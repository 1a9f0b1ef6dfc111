"""PyTorch's training stacks, as programs whose outcome must not depend on the backend.

Each runs on the default group, of 2 or 4 ranks, and may write to a folder that all ranks share.
"""

import contextlib
import datetime
import functools
import os
import tempfile
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from mpi4py import MPI
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

import mpicoll.torch  # noqa: F401

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


def _model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def _batch(seed):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(seed))


def _train(model, steps=3, optimizer=None, seed=RANK):
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), 0.1), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(_batch(10 * step + seed)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def _mesh(*names):
    shape = (SIZE,) if len(names) == 1 else (SIZE // 2, 2)
    return dist.init_device_mesh("cpu", shape, mesh_dim_names=names)


def _sharded(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _whole(model):
    return [parameter.full_tensor() for parameter in model.parameters()]


def ddp_with_join(folder):
    model = DistributedDataParallel(_model(RANK), bucket_cap_mb=0.0005)
    with model.join():
        losses = _train(model, 2 + RANK)
    return losses, list(model.parameters())


def ddp_with_unused_parameters(folder):
    layers = _model(RANK)
    layers[0].spare = nn.Parameter(torch.ones(3))
    return _train(DistributedDataParallel(layers, find_unused_parameters=True))


def ddp_with_hooks(folder):
    models = [DistributedDataParallel(_model(RANK)) for _ in range(4)]
    models[0].register_comm_hook(None, default_hooks.fp16_compress_hook)
    low_rank = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    models[1].register_comm_hook(low_rank, powerSGD_hook.powerSGD_hook)
    models[2]._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    models[3]._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    return [_train(model, 4).half() for model in models]  # gloo rounds each partial sum


def ddp_with_sparse_gradients(folder):
    torch.manual_seed(RANK)
    model = DistributedDataParallel(nn.Embedding(9, 3, sparse=True))
    model(torch.tensor([1, 1, *range(2, 2 + 3 * (RANK % 2))])).square().sum().backward()
    return model.module.weight.grad.is_sparse, model.module.weight.grad.to_dense()


def zero(folder):
    model = DistributedDataParallel(_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    losses = _train(model, optimizer=optimizer)
    optimizer.consolidate_state_dict()
    return losses, optimizer.state_dict()["state"] if RANK == 0 else None


def fsdp1(folder):
    return _train(FullyShardedDataParallel(_model(), device_id=torch.device("cpu")))


def fsdp2(folder):
    model = _sharded(_model(), _mesh("shard"))
    return _train(model), _whole(model)


def hsdp(folder):
    model = _sharded(_model(), _mesh("replicate", "shard"))
    return _train(model), _whole(model)


def tensor_parallel_under_fsdp(folder):
    mesh = _mesh("data", "model")
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = _sharded(parallel.parallelize_module(_model(), mesh["model"], plan), mesh["data"])
    return _train(model, seed=RANK // 2), _whole(model)


def redistribute(folder):
    mesh = _mesh("data", "model")
    x = distribute_tensor(_batch(0)[:7], mesh, [Shard(0), Shard(1)])
    moves = [Shard(1), Shard(0)], [Replicate(), Shard(0)], [Replicate(), Replicate()]
    partial = x.from_local(_batch(RANK), mesh, [Partial(), Partial()])
    return [y.redistribute(mesh, to).to_local() + 0 for y in (x, partial) for to in moves]


def checkpoints(folder):
    model, loaded = _sharded(_model(), _mesh("shard")), []
    dcp.save(model.state_dict(), checkpoint_id=f"{folder}/sync")
    _train(model)
    dcp.async_save(model.state_dict(), checkpoint_id=f"{folder}/async").result()
    for name in ("sync", "async"):
        dcp.load(model.state_dict(), checkpoint_id=f"{folder}/{name}")
        loaded.append(_whole(model))
    return loaded


def pretrained_weights_from_rank_0(folder):
    model = _sharded(_model(), _mesh("shard"))
    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state_dict.set_model_state_dict(model, {} if RANK else _model(1).state_dict(), options=options)
    torch.testing.assert_close(_whole(model), list(_model(1).parameters()))
    return _whole(model)


def _pipeline(schedule, per_rank, folder):
    count, indices = SIZE * per_rank, range(RANK, SIZE * per_rank, SIZE)
    layers = [_model(index) for index in indices]
    stages = [
        pipelining.PipelineStage(layer, index, count, torch.device("cpu"))
        for layer, index in zip(layers, indices, strict=True)
    ]
    runner = schedule(stages if per_rank > 1 else stages[0], 4, loss_fn=nn.functional.mse_loss)
    runner.step(*[_batch(0)] * (RANK == 0), target=_batch(1) if RANK == SIZE - 1 else None)
    return [parameter.grad for layer in layers for parameter in layer.parameters()]


def data_loader_with_workers(folder):
    data = torch.arange(8.0 * SIZE)
    sampler, totals = torch.utils.data.DistributedSampler(data), []
    for batch in torch.utils.data.DataLoader(data, 4, sampler=sampler, num_workers=1):
        dist.all_reduce(batch)
        totals.append(batch)
    return totals


def coalesced_gather(folder):
    outputs = [[torch.zeros(2, 3), torch.zeros(())] for _ in range(SIZE)]
    dist.all_gather_coalesced(outputs, [_batch(RANK)[:2, :3], torch.tensor(RANK + 0.5)])
    return outputs


def batched_messages_with_large_tags(folder):
    tags, received = (32768, 2**31 - 1), torch.zeros(2, 3)
    sends = [
        dist.P2POp(dist.isend, _batch(RANK)[i, :3], (RANK + 1) % SIZE, tag=tags[i]) for i in (0, 1)
    ]
    receives = [dist.P2POp(dist.irecv, received[i], (RANK - 1) % SIZE, tag=tags[i]) for i in (1, 0)]
    for work in dist.batch_isend_irecv(sends + receives):
        work.wait()
    return received


def counting_calls(folder):
    x, gathered = torch.ones(2), torch.zeros(SIZE, 2)
    with CommDebugMode() as mode:
        dist.all_reduce(x)
        dist.broadcast(x, 0, async_op=True).wait()
        dist.all_gather(list(gathered), x)
        dist.reduce(x, 1)
        _train(_sharded(_model(), _mesh("shard")), 1)
    return gathered, {str(name): count for name, count in mode.get_comm_counts().items()}


def profile(folder):
    with torch.profiler.profile(record_shapes=True) as profiler:
        dist.all_reduce(torch.ones(2, 3))
        dist.broadcast(torch.ones(4), 0)
    names = [f"{dist.get_backend()}:{call}" for call in ("all_reduce", "broadcast")]
    shapes = [[x.input_shapes for x in profiler.events() if x.name == name] for name in names]
    assert all(shapes)
    return shapes


def group_services(folder):
    group = dist.new_group()
    group.get_group_store().set(f"from {RANK}", str(RANK))
    dist.monitored_barrier(group, datetime.timedelta(seconds=60))
    before = group._get_sequence_number_for_group()
    dist.all_reduce(torch.ones(1), group=group)
    dist.barrier(group)
    word = group.get_group_store().get(f"from {(RANK + 1) % SIZE}")
    devices = {device.type for device in group._device_types}
    return int(word), group._get_sequence_number_for_group() - before, devices == {"cpu", "cuda"}


_PROGRAMS = (
    *(ddp_with_join, ddp_with_unused_parameters, ddp_with_hooks, ddp_with_sparse_gradients, zero),
    *(fsdp1, fsdp2, hsdp, tensor_parallel_under_fsdp, redistribute, checkpoints),
    *(pretrained_weights_from_rank_0, data_loader_with_workers, coalesced_gather),
    *(batched_messages_with_large_tags, counting_calls, profile, group_services),
)
_SCHEDULES = {"GPipe": 1, "1F1B": 1, "Interleaved1F1B": 2, "LoopedBFS": 2}
STACKS = {program.__name__: program for program in _PROGRAMS} | {
    f"pipeline_{name}": functools.partial(_pipeline, getattr(pipelining, f"Schedule{name}"), count)
    for name, count in _SCHEDULES.items()
}


@contextlib.contextmanager
def _default_group(backend):
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=120))
    with tempfile.TemporaryDirectory() as own, warnings.catch_warnings(record=True):
        warnings.simplefilter("ignore")
        yield WORLD.bcast(own)
        dist.barrier()
    dist.destroy_process_group()


def outcomes(backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with _default_group(backend) as folder:
        return {name: program(folder) for name, program in STACKS.items()}


def assert_same_on_both_backends():
    found, expected = outcomes("mpicoll"), outcomes("gloo")
    torch.testing.assert_close(found, expected)  # an error names the program
    return len(found)
