"""The shapes of job in which the suite runs, and which tests each of them takes."""

import hashlib
from typing import NamedTuple

from tests.support import jobs


class World(NamedTuple):
    ranks: int
    #: Beside the tests whose home it is, it runs one in so many of the others.
    period: int = 1
    #: The settings with which MPICH takes the machine for several nodes.
    nodes: dict | None = None
    #: Whether MPI starts before mpicoll is imported, which over TCP makes calls wait their turn.
    is_mpi_first: bool = False
    #: The folders that it leaves out, since importing them takes longer than its sample.
    left_out: tuple = ()


def _cliques(count, **settings):
    return {"MPIR_CVAR_NUM_CLIQUES": str(count), "MPIR_CVAR_CLIQUES_BY_BLOCK": "1", **settings}


_HEAVY = ("tests/torch", "tests/bench")
_ONE_AND_THREE = {"HYDRA_HOST_FILE": str(jobs.ROOT / "tests/cluster/one-and-three")}
_ROUND_ROBIN = _cliques(3, MPIR_CVAR_CLIQUES_BY_BLOCK="0")

#: The world of 2 compiles most kernels, so that larger jobs need not spin while they wait for them.
WORLDS = {
    "2": World(2),
    "1": World(1, 8),
    "3": World(3, 8),
    "4": World(4, 8),
    "8": World(8, 16, left_out=_HEAVY),
    "two-nodes": World(4, 16, _cliques(2), is_mpi_first=True),
    "1+1": World(2, 16, _cliques(2)),
    "1+3": World(4, 16, _ONE_AND_THREE, left_out=_HEAVY),
    "2+2+2": World(6, 16, _ROUND_ROBIN, left_out=_HEAVY),
    "1+1+1": World(3, 16, _cliques(3), is_mpi_first=True),
    "no-thread": World(4, 16, _cliques(2, MPICOLL_PROGRESS="0"), left_out=_HEAVY),
    "1+1+1-no-thread": World(3, 16, _cliques(3, MPICOLL_PROGRESS="0"), left_out=_HEAVY),
    "plain": World(0),
}

MPICH_OVER_TCP = {
    "HYDRA_LAUNCHER": "fork",
    "HYDRA_IFACE": "lo",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
# Open MPI sees two nodes only under slurm/check, which needs root. This gives their network.
OPEN_MPI_OVER_TCP = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}


def fits(item, ranks, is_on_one_node):
    counts = item.get_closest_marker("ranks")
    other_layout = item.get_closest_marker("several_nodes" if is_on_one_node else "one_node")
    return not other_layout and (not counts or ranks in counts.args)


def home_of(item):
    """The first world that a test of the kind `mpi` fits. It always runs there."""
    for name, world in WORLDS.items():
        is_collected = world.ranks and not item.nodeid.startswith(world.left_out)
        if is_collected and fits(item, world.ranks, not world.nodes):
            return name
    return None


def is_in_sample(item, seed, period):
    return int.from_bytes(hashlib.sha256(f"{seed} {item.nodeid}".encode()).digest()) % period == 0
