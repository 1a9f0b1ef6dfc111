"""How device memory reaches the peers, for each MPI library and operation. Needs no CuPy.

direct: MPI's non-blocking collectives take the device buffers.
moved: Isend and Irecv take them, and our kernels reduce.
staged: the host transports take pinned copies.
"""

from __future__ import annotations

import itertools
import sys
from array import array
from typing import NamedTuple

from mpicoll import _environment
from mpicoll._model import arithmetic
from mpicoll._model.pattern import Flow, Movement, Pattern, Reduction, Spread
from mpicoll._mpi import MPI
from mpicoll._transports import mpi_ops
from mpicoll._transports.cuda_support import FAMILIES, library

VARIABLE = "MPICOLL_CUDA_ROUTE"
ROUTES = ("direct", "moved", "staged")


class _Entry(NamedTuple):
    direct_on: tuple[str, ...]  # the libraries that document the call for device buffers
    moved_up_to: int  # ranks
    crashes_on: tuple[str, ...] = ()  # where not even MPICOLL_CUDA_ROUTE makes it direct


# A moved operation has one step, since a second would need the peers' Python. Some then cost
# a rank one whole array for each peer, which beats staging only in a small group.
_FEW, _ANY = 4, sys.maxsize
# Open MPI's non-blocking reductions read device pointers on the CPU (its issues 9845 and 12045).
_TABLE = {
    "all_reduce": _Entry(("MPICH",), _FEW, crashes_on=("Open MPI",)),
    "reduce_scatter": _Entry(("MPICH",), _ANY, crashes_on=("Open MPI",)),
    "reduce": _Entry(("MPICH",), _FEW, crashes_on=("Open MPI",)),
    "scan": _Entry(("MPICH",), _FEW, crashes_on=("Open MPI",)),
    "broadcast": _Entry(("MPICH",), _FEW),
    "all_gather": _Entry(("MPICH",), _ANY),
    "all_to_all": _Entry(("MPICH",), _ANY),
    "point to point": _Entry(("MPICH",), _ANY),
}
_COLLECTIVE_FLOWS = {
    Flow.BROADCAST: "broadcast",
    Flow.ALL_GATHER: "all_gather",
    Flow.ALL_TO_ALL: "all_to_all",
}


class Policy(NamedTuple):
    """All that a route depends on, apart from the operation. It is equal across a group."""

    family: str
    choice: str  # "auto" on a CUDA-aware library, or else a route

    def route(self, operation: str, size: int, has_built_in_op: bool = True) -> str:
        if self.choice in ("moved", "staged"):
            return self.choice
        entry, forced = _TABLE[operation], self.choice == "direct"
        allowed = self.family not in entry.crashes_on if forced else self.family in entry.direct_on
        if allowed and has_built_in_op:  # an op of ours is host code
            return "direct"
        return "moved" if size <= entry.moved_up_to else "staged"

    def route_of(self, pattern: Pattern) -> str:
        if pattern.prologues or isinstance(getattr(pattern, "op", ""), arithmetic.Custom):
            return "staged"  # only the host has a kernel for it
        if isinstance(pattern, Movement):
            return self.route(_COLLECTIVE_FLOWS.get(pattern.flow, "point to point"), pattern.size)
        assert isinstance(pattern, Reduction)
        if pattern.spread is Spread.SCATTER:
            operation = "reduce_scatter" if all(pattern.parts) else "reduce"
        else:
            operation = "all_reduce" if pattern.spread is Spread.ALL else "scan"
        plain = arithmetic.simplify(pattern.op, arithmetic.accumulation_dtype(pattern.dtype))
        return self.route(operation, pattern.size, mpi_ops.is_built_in(plain))


STAGED = Policy("other", "staged")
_POLICIES = list(itertools.starmap(Policy, itertools.product(FAMILIES, ("auto", *ROUTES))))


def own_policy() -> Policy:
    """What this rank would do by itself. Raises if MPICOLL_CUDA_ROUTE cannot be followed."""
    choice = _environment.choice(VARIABLE, ("auto", *ROUTES), "auto")
    family, is_cuda_aware, why_not = library()
    if choice == "staged" or (choice == "auto" and not is_cuda_aware):
        return STAGED
    if is_cuda_aware is False:
        raise ValueError(
            f"{VARIABLE}={choice!r} would crash, since MPI is not CUDA-aware here ({why_not}); "
            "unset the variable, or turn on the library's CUDA support"
        )
    return Policy(family, choice)


def agree(comm: MPI.Intracomm) -> Policy:
    """The policy of a new group: staged, unless all its ranks have the same. Collective."""
    try:
        own = own_policy()
    except ValueError:
        own = STAGED  # the first device array raises it, and a program without any is unaffected
    own_bit = 1 << _POLICIES.index(own)
    seen = array("i", [own_bit])
    comm.Allreduce(MPI.IN_PLACE, seen, MPI.BOR)
    return own if seen[0] == own_bit else STAGED


def report() -> list[str]:
    """Lines for `doctor`, about this rank. Starts MPI."""
    _, is_cuda_aware, why_not = library()
    answer = {True: "yes", False: f"no: {why_not}", None: f"in doubt: {why_not}"}[is_cuda_aware]
    lines = [f"CUDA-aware MPI: {answer}"]
    try:
        policy = own_policy()
    except ValueError as error:
        return [*lines, f"route of device arrays: none, as {error}"]
    if chosen := _environment.text(VARIABLE):
        lines.append(f"{VARIABLE}: {chosen}")
    operations: dict[str, list[str]] = {}
    for operation in _TABLE:
        few, many = policy.route(operation, _FEW), policy.route(operation, _FEW + 1)
        text = few if few == many else f"{few} up to {_FEW} ranks, then {many}"
        operations.setdefault(text, []).append(operation)
    if len(operations) == 1:
        return [*lines, f"route of device arrays: {next(iter(operations))}"]
    return lines + [f"route of {', '.join(names)}: {text}" for text, names in operations.items()]
