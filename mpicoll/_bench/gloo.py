"""PyTorch's own functional collectives, on its gloo backend, as a peer."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator

from mpicoll import WORLD, all_reduce
from mpicoll._bench.case import SUBJECT, Case, Contender, Settings, Trial, Unavailable, equal_to
from mpicoll._bench.collectives import all_reduce_bus_bytes
from mpicoll._bench.machine import count_nodes
from mpicoll._bench.ramp import Ramp
from mpicoll._mpi import MPI


@contextlib.contextmanager
def gloo_world() -> Iterator[None]:
    """PyTorch's default process group on gloo, over loopback, with the ranks of the MPI job."""
    comm = MPI.COMM_WORLD
    if not all(comm.allgather(importlib.util.find_spec("torch") is not None)):
        raise Unavailable("PyTorch is not installed")
    if count_nodes() > 1:
        raise Unavailable("gloo is only set up for ranks on one node")
    distributed = importlib.import_module("torch.distributed")
    if not (distributed.is_available() and distributed.is_gloo_available()):
        raise Unavailable("this PyTorch was built without gloo")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(prefix="mpicoll-bench-") as directory:
        # Meeting through a file opens no port to the network, as a TCPStore would.
        store = distributed.FileStore(os.path.join(comm.bcast(directory), "store"), comm.size)
        distributed.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.size)
        yield
        distributed.destroy_process_group()
        del store
        comm.Barrier()


def _build(settings: Settings, nbytes: int) -> Trial:
    torch = importlib.import_module("torch")
    functional = importlib.import_module("torch.distributed._functional_collectives")
    ramp, config = Ramp.of_bytes(nbytes, settings.dtype), settings.config
    x, tensor = ramp.array, torch.from_numpy(ramp.array)
    theirs, group = functional.all_reduce, torch.distributed.group.WORLD
    contenders = [
        Contender(SUBJECT, lambda: all_reduce(x, "sum", WORLD, config=config).wait()),
        Contender("gloo", lambda: theirs(tensor, "sum", group).wait()),
    ]
    return Trial(contenders, ramp.rewrite, equal_to(ramp.total), all_reduce_bus_bytes(x.nbytes))


GLOO = Case("gloo", "all_reduce sum, against PyTorch's on gloo", _build, setup=gloo_world)
