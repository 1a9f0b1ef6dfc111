"""Giving each rank of a node a GPU."""

from __future__ import annotations

from mpicoll import _environment
from mpicoll._engine import background, cuda_context
from mpicoll._mpi import MPI

# Slurm's comes last: under an mpiexec inside a job, it counts that launcher's daemons.
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)


def bind_device() -> int:
    """Give this rank one of its node's GPUs, and make that this thread's current device.

    The ranks of a node take the GPUs in turn. Only those in `CUDA_VISIBLE_DEVICES` count, so a rank
    to which Slurm shows one GPU gets that one. All ranks must call this. It needs MPI only under a
    launcher that does not tell a process its rank within the node.

    Returns
    -------
    int
        The number of the GPU.

    Raises
    ------
    ImportError
        If CuPy is not installed.
    RuntimeError
        If no GPU can be used.
    """
    local_rank = _local_rank()
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            f"bind_device: CuPy cannot be imported ({error}); "
            "install mpicoll[cuda12] or mpicoll[cuda13]"
        ) from error
    try:
        count: int = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        visible = _environment.text("CUDA_VISIBLE_DEVICES")
        raise RuntimeError(
            f"bind_device: no GPU can be used ({error}; CUDA_VISIBLE_DEVICES={visible!r}); "
            "under Slurm, ask for some with --gpus-per-node"
        ) from error
    cupy.cuda.Device(local_rank % count).use()
    background.use_cuda_context(cuda_context.primary(local_rank % count))
    return local_rank % count


def _local_rank() -> int:
    for variable in _LOCAL_RANKS:
        if (value := _environment.text(variable)).isdigit():
            return int(value)
    node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    try:
        return node.Get_rank()
    finally:
        node.Free()
