"""How device memory reaches the peers, for each MPI library and operation. Needs no CuPy.

direct: MPI's non-blocking collectives take the device buffers.
moved: Isend and Irecv take them, and our kernels reduce.
staged: the host transports take pinned copies.
"""

from __future__ import annotations

import itertools
from array import array
from typing import NamedTuple

from mpicoll import _environment, _tuning
from mpicoll._model import arithmetic
from mpicoll._model.pattern import Flow, Movement, Pattern, Reduction, Spread
from mpicoll._mpi import MPI
from mpicoll._transports import mpi_ops
from mpicoll._transports.cuda_support import FAMILIES, library

VARIABLE = "MPICOLL_CUDA_ROUTE"
ROUTES = ("direct", "moved", "staged")


class _Entry(NamedTuple):
    #: Whether its messages take several rounds, of which the progress threads post all but one.
    has_rounds: bool
    is_reduction: bool = False


#: Without those threads it takes one round, which costs a rank a whole array for each peer. That
#: beats staging only up to so many ranks.
_FEW = 4
_TABLE = {
    "all_reduce": _Entry(has_rounds=True, is_reduction=True),
    "reduce_scatter": _Entry(has_rounds=False, is_reduction=True),
    "reduce": _Entry(has_rounds=True, is_reduction=True),
    "scan": _Entry(has_rounds=True, is_reduction=True),
    "broadcast": _Entry(has_rounds=True),
    "all_gather": _Entry(has_rounds=False),
    "all_to_all": _Entry(has_rounds=False),
    "point to point": _Entry(has_rounds=False),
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
    has_threads: bool = True  # whether every rank may have a progress thread
    has_gpus: bool = True  # whether every rank had chosen a GPU when the group was made

    def route(self, operation: str, size: int, has_built_in_op: bool = True) -> str:
        if self.choice in ("moved", "staged"):
            return self.choice
        has_rounds, is_reduction = _TABLE[operation]
        can_move = self.has_threads or not has_rounds or size <= _FEW
        if self.choice == "direct":
            # Open MPI's reductions read device pointers on the CPU (its issues 9845 and 12045).
            is_direct = not (is_reduction and self.family == "Open MPI")
        else:
            # Only MPICH documents its collectives for device buffers. It reduces them on the host.
            is_direct = self.family == "MPICH" and not (is_reduction and can_move)
        if is_direct and has_built_in_op:  # an op of ours is host code
            return "direct"
        return "moved" if can_move else "staged"

    def route_of(self, pattern: Pattern) -> str:
        if pattern.prologues or isinstance(getattr(pattern, "op", ""), arithmetic.Custom):
            return "staged"  # only the host has a kernel for it
        if self.choice == "auto" and _is_small(pattern):
            return "staged"
        if isinstance(pattern, Movement):
            return self.route(_COLLECTIVE_FLOWS.get(pattern.flow, "point to point"), pattern.size)
        assert isinstance(pattern, Reduction)
        if pattern.spread is Spread.SCATTER:
            operation = "reduce_scatter" if all(pattern.parts) else "reduce"
        else:
            operation = "all_reduce" if pattern.spread is Spread.ALL else "scan"
        plain = arithmetic.simplify(pattern.op, arithmetic.accumulation_dtype(pattern.dtype))
        return self.route(operation, pattern.size, mpi_ops.is_built_in(plain))


def _is_small(pattern: Pattern) -> bool:
    """Only a size that all ranks know may decide. Neighbours would not find that they differ."""
    is_agreed = pattern.uniform and not pattern.is_among_neighbours
    return is_agreed and sum(x.nbytes for x in pattern.inputs) < _tuning.LEAST_DEVICE_BYTES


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


def agree(comm: MPI.Intracomm, has_thread: bool, has_gpu: bool) -> Policy:
    """The policy of a new group: staged, unless all its ranks have the same. Collective."""
    try:
        own = own_policy()
    except ValueError:
        own = STAGED  # the first device array raises it, and a program without any is unaffected
    own_bit = 1 << _POLICIES.index(own)
    seen = array("i", [own_bit, not has_thread, not has_gpu])
    comm.Allreduce(MPI.IN_PLACE, seen, MPI.BOR)
    agreed = own if seen[0] == own_bit else STAGED
    return agreed._replace(has_threads=not seen[1], has_gpus=not seen[2])


def report(has_thread: bool = True) -> list[str]:
    """Lines for `doctor`, about this rank. Starts MPI."""
    _, is_cuda_aware, why_not = library()
    answer = {True: "yes", False: f"no: {why_not}", None: f"in doubt: {why_not}"}[is_cuda_aware]
    lines = [f"CUDA-aware MPI: {answer}"]
    try:
        policy = own_policy()._replace(has_threads=has_thread)
    except ValueError as error:
        return [*lines, f"route of device arrays: none, as {error}"]
    if chosen := _environment.text(VARIABLE):
        lines.append(f"{VARIABLE}: {chosen}")
    operations: dict[str, list[str]] = {}
    for operation in _TABLE:
        few, many = policy.route(operation, _FEW), policy.route(operation, _FEW + 1)
        text = few if few == many else f"{few} up to {_FEW} ranks, then {many}"
        operations.setdefault(text, []).append(operation)
    for text, names in operations.items():
        subject = ", ".join(names) if len(operations) > 1 else "device arrays"
        lines.append(f"route of {subject}: {text}")
    if policy.choice == "auto":
        kibibytes = _tuning.LEAST_DEVICE_BYTES // _tuning.KIB
        lines.append(f"most calls under {kibibytes} KiB are staged, which is quicker")
    return lines
