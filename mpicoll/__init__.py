"""PyTorch's functional collectives, for Python programs on MPI.

A collective is a function that all ranks of a group call together. It takes an array, returns a new
one, and leaves its input alone. Start this program with `mpiexec -n 4 python program.py`::

    import numpy as np
    import mpicoll

    total = mpicoll.all_reduce(np.ones(3), "sum", mpicoll.WORLD)
    print(total)  # [4. 4. 4.]

The call returns before the other ranks have answered. Its result is a lazy array, which waits when
you first use its values. `total.wait()` gives the plain array.

The package offers:

- Reductions: `all_reduce`, `reduce`, `reduce_scatter_single`, `scan`, `exact_sum` and
  `all_reduce_loc`.
- Data movement: `broadcast`, `all_gather_single`, `gather`, `scatter`, `all_to_all`,
  `all_to_all_single`, `shift` and `permute_tensor`.
- Grids and particles: `halo_exchange`, `halo_reduce`, `ghost_gather`, `ghost_reduce`,
  `redistribute` and `exchange`.
- Python objects: `broadcast_object`, `all_gather_object`, `gather_object`, `scatter_object` and
  `all_to_all_object`.
- Groups of ranks: `WORLD`, `new_group`, `split`, `init_device_mesh` and `barrier`.
- Faster time loops: `bind`, `batch`, and the functions whose names end in `_coalesced`.

These rules hold for every collective:

- All ranks of a group start its collectives in the same order. They may wait in any order.
- An input is a NumPy array, a CuPy array, a PyTorch tensor, a lazy result, a number or a nested
  list. You may overwrite it as soon as the call returns. The result belongs to the input's library,
  and numbers and lists give NumPy arrays.
- `group` is `WORLD`, an mpi4py communicator, a mesh, or another form that `ProcessGroup` lists.
  Arguments such as `src` and `dst` are ranks within that group.
- `out` is a writable array with the result's shape, dtype and library. It may be strided, and may
  overlap the input. If you keep the result, wait for it before you use `out`. If you discard the
  result, the call blocks until `out` is filled.
- A bad argument raises `TypeError`, `ValueError` or `IndexError` before anything is sent. A failure
  of the communication raises `CollectiveError`, usually at the wait.

The examples in these docstrings run on two ranks, after `from mpicoll import *`,
`import numpy as np` and `rank = WORLD.rank()`.
"""

import typing as _typing

from mpicoll import _libraries, _upcalls
from mpicoll._arrays.lazy import AsyncCollectiveTensor, wait_tensor, wait_tensors
from mpicoll._calls.batch import batch
from mpicoll._calls.bound import BoundCall
from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._collectives.all_gather import all_gather_single, all_gather_single_coalesced
from mpicoll._collectives.all_reduce import all_reduce, all_reduce_coalesced
from mpicoll._collectives.all_reduce_loc import all_reduce_loc
from mpicoll._collectives.all_to_all import all_to_all
from mpicoll._collectives.all_to_all_single import all_to_all_single
from mpicoll._collectives.barrier import barrier
from mpicoll._collectives.bind import bind
from mpicoll._collectives.box_map import BoxMap
from mpicoll._collectives.broadcast import broadcast
from mpicoll._collectives.exact_sum import exact_sum
from mpicoll._collectives.exchange import exchange
from mpicoll._collectives.gather import gather
from mpicoll._collectives.ghosts import ghost_gather, ghost_reduce
from mpicoll._collectives.halo_exchange import halo_exchange, halo_exchange_coalesced
from mpicoll._collectives.halo_reduce import halo_reduce
from mpicoll._collectives.index_map import IndexMap
from mpicoll._collectives.objects import (
    all_gather_object,
    all_to_all_object,
    broadcast_object,
    gather_object,
    scatter_object,
)
from mpicoll._collectives.permute_tensor import permute_tensor
from mpicoll._collectives.redistribute import redistribute
from mpicoll._collectives.reduce import reduce
from mpicoll._collectives.reduce_scatter import (
    reduce_scatter_single,
    reduce_scatter_single_coalesced,
)
from mpicoll._collectives.scan import scan
from mpicoll._collectives.scatter import scatter
from mpicoll._collectives.shift import shift
from mpicoll._collectives.split import split
from mpicoll._config import Config
from mpicoll._errors import CollectiveError, CollectiveMismatch, CollectiveTimeout, LaunchError
from mpicoll._groups import habits as _habits
from mpicoll._groups import pickling as _pickling
from mpicoll._groups.mesh import DeviceMesh, init_device_mesh
from mpicoll._groups.process_group import WORLD, ProcessGroup, new_group
from mpicoll._process.session import progress
from mpicoll._torch import gates as _gates

__version__ = "0.2.0"

__all__ = [
    "WORLD",
    "AsyncCollectiveTensor",
    "BoundCall",
    "BoxMap",
    "CollectiveError",
    "CollectiveMismatch",
    "CollectiveTimeout",
    "Config",
    "DeviceMesh",
    "IndexMap",
    "LaunchError",
    "ProcessGroup",
    "ReduceOp",
    "all_gather_into_tensor_coalesced",
    "all_gather_object",
    "all_gather_single",
    "all_gather_single_autograd",
    "all_gather_single_coalesced",
    "all_gather_tensor",
    "all_gather_tensor_autograd",
    "all_reduce",
    "all_reduce_coalesced",
    "all_reduce_loc",
    "all_to_all",
    "all_to_all_object",
    "all_to_all_single",
    "all_to_all_single_autograd",
    "barrier",
    "batch",
    "bind",
    "broadcast",
    "broadcast_object",
    "exact_sum",
    "exchange",
    "gather",
    "gather_object",
    "ghost_gather",
    "ghost_reduce",
    "halo_exchange",
    "halo_exchange_coalesced",
    "halo_reduce",
    "init_device_mesh",
    "new_group",
    "permute_tensor",
    "progress",
    "redistribute",
    "reduce",
    "reduce_scatter_single",
    "reduce_scatter_single_autograd",
    "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_autograd",
    "reduce_scatter_tensor_coalesced",
    "scan",
    "scatter",
    "scatter_object",
    "shift",
    "split",
    "wait_tensor",
    "wait_tensors",
]

# PyTorch's older names
all_gather_tensor = all_gather_tensor_autograd = all_gather_single_autograd = all_gather_single
all_gather_into_tensor_coalesced = all_gather_single_coalesced
all_to_all_single_autograd = all_to_all_single
reduce_scatter_tensor = reduce_scatter_single
reduce_scatter_tensor_autograd = reduce_scatter_single_autograd = reduce_scatter_single
reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        raise _habits.missing("module 'mpicoll'", name, _habits.ON_THE_PACKAGE)


_upcalls.install()
# PyTorch comes first, since its CUDA tensors would also pass for CuPy's inputs.
_gates.register([globals()[name] for name in __all__])
_libraries.register()
_pickling.register()
