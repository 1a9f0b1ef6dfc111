"""`broadcast(shared=True)`: an array in an anonymous file, which a node's ranks map read-only."""

from __future__ import annotations

import contextlib
import errno
import marshal
import mmap
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array
from mpicoll._arrays.lazy import AsyncCollectiveTensor, lazy_result
from mpicoll._calls import entry, planning
from mpicoll._calls.batch import outside_batch
from mpicoll._calls.collective import Collective
from mpicoll._calls.count_round import Agreement, count_round
from mpicoll._collectives.barrier import barrier
from mpicoll._collectives.size_round import SIZE_ROUND
from mpicoll._config import Config
from mpicoll._diagnosis import reports
from mpicoll._errors import CollectiveMismatch, MemoryErrorOnAllRanks
from mpicoll._groups.process_group import ProcessGroup, subgroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._model.pattern import Spec
from mpicoll._native.memory import handover, libc, share

_CALL = "broadcast"
_FILE_NAME = "mpicoll-table"
_ADVERT_BYTES = 256
_READY, _FILE_TOO_LARGE, _NO_MEMORY, _NO_ADDRESSES = range(4)
_SHORTAGES = {
    _NO_MEMORY: "cannot allocate its node's table",
    _NO_ADDRESSES: "cannot map the table; raise its limit on virtual memory (ulimit -v)",
}


def check_sharable(value: Any) -> None:
    if value is not None and as_array(_CALL, value)[1]:
        raise TypeError(
            f"{_CALL}: shared=True takes a NumPy array, since no other can be read-only; convert it"
        )


def shared_table(
    broadcast: Collective, value: Any, src: Any, group: GroupLike, tag: str, config: Config | None
) -> AsyncCollectiveTensor:
    array, (root,) = as_array(_CALL, value)[0], broadcast.check(src)
    planning.check_options(_CALL, tag, config)
    whole, spec = resolve_group(_CALL, group), Spec(array.shape, array.dtype)
    pattern = broadcast.describe(spec, whole, root)
    config, channel = planning.open_group(whole, pattern, tag, config), whole._channel
    nodes, topology = channel.topology.nodes, channel.topology

    def spread(data: np.ndarray, first: int, among: ProcessGroup) -> None:
        raw = data.reshape(-1).view(np.uint8)
        entry.start_into(broadcast, raw, (raw,), among, tag, config, first).wait()

    with outside_batch(), contextlib.ExitStack() as files:
        node = whole if len(nodes) == 1 else subgroup(whole, topology.local, config.timeout)
        is_first, can_share = node.rank() == 0, bool(node._channel.window and spec.nbytes)
        firsts = node
        if is_first and len(nodes) > 1:
            firsts = subgroup(whole, [ranks[0] for ranks in nodes], config.timeout)
        files.enter_context(_failing_together(node, firsts))
        descriptor, state = -1, _READY if _can_map(spec.nbytes) else _NO_ADDRESSES
        if is_first and can_share and state == _READY:
            descriptor, state = _new_file(spec.nbytes, files)
        states = _agree(f"{pattern.agreed}, shared=True", state, whole, tag, config)
        why = node._channel.why_no_window
        if states[topology.local[0]] == _FILE_TOO_LARGE:
            can_share, why = False, "the table exceeds the limit on file size (ulimit -f)"
        if can_share:
            descriptor = _from_first(descriptor, node, lambda x: spread(x, 0, node), files)
            table = np.ndarray(*spec, mmap.mmap(descriptor, spec.nbytes))
        else:
            table = np.empty(*spec)
        if channel.rank == root:
            table[...] = array
        if not can_share:
            _warn_of_copies(node, spec, why)
            spread(table, topology.local_rank_of[root] if root in topology.local else 0, node)
        barrier(node, tag, config=config)
        if len(nodes) > 1:
            if is_first:
                spread(table, topology.node_of[root], firsts)
            if not can_share:
                spread(table, 0, node)
            barrier(node, tag, config=config)
        if can_share:
            del table  # or it would take the addresses twice
            table = np.ndarray(*spec, mmap.mmap(descriptor, spec.nbytes, access=mmap.ACCESS_READ))
    table.flags.writeable = False
    return lazy_result(table, None)


@contextlib.contextmanager
def _failing_together(*groups: ProcessGroup) -> Iterator[None]:
    """The peers may be waiting on any of these."""
    try:
        yield
    except (MemoryErrorOnAllRanks, CollectiveMismatch):
        raise
    except BaseException as error:
        for group in groups:
            group._channel.fall_out_of_step(error)
        raise


def _can_map(nbytes: int) -> bool:
    try:
        mmap.mmap(-1, nbytes + 1, mmap.MAP_PRIVATE, prot=0).close()
    except OSError:
        return share.address_limit() is None  # it is then the memory that is short
    return True


def _new_file(nbytes: int, files: contextlib.ExitStack) -> tuple[int, int]:
    """Its descriptor and this rank's state. It has its pages, so that a shortage is no SIGBUS."""
    try:
        descriptor = libc.anonymous_file(_FILE_NAME)
        files.callback(os.close, descriptor)
        libc.give_pages(descriptor, 0, nbytes)
    except OSError as error:
        return -1, _FILE_TOO_LARGE if error.errno == errno.EFBIG else _NO_MEMORY
    return descriptor, _READY


def _from_first(
    own: int, node: ProcessGroup, spread: Callable[[np.ndarray], None], files: contextlib.ExitStack
) -> int:
    """A descriptor of the file that the node's first rank has made."""
    window, ticket, is_first = node._channel.window, None, node.rank() == 0
    if is_first and window and window.needs_sockets:
        ticket = files.enter_context(handover.offered([own]))
    advert = marshal.dumps((os.getpid(), own, ticket and tuple(ticket))).ljust(_ADVERT_BYTES)
    spread(words := np.frombuffer(advert, np.uint8).copy())
    if is_first:
        return own
    pid, theirs, fields = marshal.loads(words.tobytes())
    ticket = fields and handover.Ticket(*fields)
    return files.enter_context(handover.opened(pid, [theirs], _FILE_NAME, ticket))[0][0]


def _agree(text: str, state: int, group: ProcessGroup, tag: str, config: Config) -> list[int]:
    """The states of all ranks."""
    agreement, received = Agreement.on(_CALL, text), np.empty(group.size(), np.int64)
    marked = agreement.mark | state
    states = count_round(SIZE_ROUND, marked, received, agreement, group, tag, config)
    if shortage := _SHORTAGES.get(worst := max(states)):
        ranks = reports.name_ranks(group._channel, [states.index(worst)])
        raise MemoryErrorOnAllRanks(f"{_CALL}({text}): {ranks} {shortage}")
    return states


def _warn_of_copies(node: ProcessGroup, spec: Spec, why: str) -> None:
    if spec.nbytes and node.size() > 1 and node.rank() == 0:
        warnings.warn(f"{_CALL}: shared=True gives each rank a copy, since {why}", stacklevel=4)
