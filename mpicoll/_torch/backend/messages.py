"""torch.distributed's send and recv, as MPI messages."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from mpicoll._arguments import check_group_rank
from mpicoll._config import Config, default_config
from mpicoll._engine import waiting
from mpicoll._errors import CollectiveError, CollectiveMismatch
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._mpi import MPI
from mpicoll._process import opening, state
from mpicoll._torch import private
from mpicoll._torch.backend.work import copy_into
from mpicoll._torch.tensors.memory import NUMPY_DTYPES, check_tensor, finished, from_numpy, to_numpy
from mpicoll._tuning import MAX_COUNT

#: The caller's tag follows the data, since MPI may have fewer tags than PyTorch.
_TRAILER = np.dtype(np.int64)
_OWN_TAG = -1

# Requests do not keep their buffers alive, and the caller may drop a Message.
_in_flight: set[Message] = set()


class Mailbox:
    """A communicator on which the caller's tags cannot meet those of the collectives."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group, channel = group, group._channel
        made: list[MPI.Intracomm] = []
        opening.run_collectively(
            self,
            f"making group {channel.name!r}",
            channel.world_ranks,
            lambda: made.append(channel.comm.Dup()),
            default_config().timeout,
        )
        self.comm = made[0]
        channel.when_closed = self._close
        self._bound = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767

    def _close(self) -> None:
        """A message that nobody has received might turn up on a communicator that is made later."""
        if not self.comm.Iprobe(MPI.ANY_SOURCE, MPI.ANY_TAG):
            self.comm.Free()

    def send(self, tensor: torch.Tensor, dst: int, tag: int, config: Config | None) -> Message:
        self._check("send", tensor, dst, tag)
        return self._send(to_numpy("send", tensor), dst, tag, config)

    def receive(
        self, tensor: torch.Tensor, src: int | None, tag: int, config: Config | None
    ) -> Message:
        self._check("recv", tensor, src, tag)
        return self._receive(finished("recv", tensor), src, tag, config)

    def monitored_barrier(self, seconds: float, names_all: bool, config: Config | None) -> None:
        """Rank 0 hears from each rank and tells them the outcome. The errors read as gloo's do."""
        rank, peers = self.group.rank(), range(1, self.group.size())
        if rank:
            self._send(np.zeros(0), 0, _OWN_TAG, config)
            self._receive(
                has_passed := torch.zeros((), dtype=torch.bool, device="cpu"), 0, _OWN_TAG, config
            ).wait()
            if not has_passed:
                raise CollectiveError(
                    f"Rank {rank} successfully reached monitoredBarrier, but received errors while "
                    "waiting for send/recv from rank 0; that rank names the ones that were late"
                )
            return
        deadline, nothing = time.monotonic() + seconds, torch.zeros(0, device="cpu")
        arrivals = {peer: self._receive(nothing, peer, _OWN_TAG, config) for peer in peers}
        late = [str(peer) for peer in peers if not _arrives(arrivals[peer], deadline)]
        for peer in peers:
            self._send(np.array(not late), peer, _OWN_TAG, config)
        if late:
            who = f"Ranks {', '.join(late)}" if names_all else f"Rank {late[0]}"
            raise CollectiveError(
                f"Rank 0 timed out in monitoredBarrier: {who} failed to pass monitoredBarrier "
                f"in {seconds * 1000:.0f} ms"
            )

    def _send(self, array: np.ndarray, dst: int, tag: int, config: Config | None) -> Message:
        self.group._channel.check_usable()
        buffer = np.empty(array.nbytes + _TRAILER.itemsize, np.uint8)
        np.ndarray(array.shape, array.dtype, buffer)[...] = array
        buffer[array.nbytes :].view(_TRAILER)[0] = tag
        request = self.comm.Isend(buffer, dst, self._mpi_tag(tag))
        return Message(self, dst, tag, request, buffer, None, config)

    def _receive(
        self, target: torch.Tensor, src: int | None, tag: int, config: Config | None
    ) -> Message:
        self.group._channel.check_usable()
        buffer = np.empty(target.nbytes + _TRAILER.itemsize, np.uint8)
        request = self.comm.Irecv(
            buffer, MPI.ANY_SOURCE if src is None else src, self._mpi_tag(tag)
        )
        return Message(self, src, tag, request, buffer, target, config)

    def _mpi_tag(self, tag: int) -> int:
        return self._bound if tag == _OWN_TAG else tag % self._bound

    def _check(self, call: str, tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        if peer is not None:
            check_group_rank(call, "dst" if call == "send" else "src", peer, self.group.size())
        if tag < 0:
            raise ValueError(f"{call}: tag={tag} must be 0 or more")
        check_tensor(call, tensor)
        if tensor.nbytes + _TRAILER.itemsize > MAX_COUNT:
            raise ValueError(f"{call}: the tensor has {tensor.nbytes} bytes; split it below 2 GiB")
        for message in list(_in_flight):
            if message.target is None:
                message.is_completed()  # frees the buffers of sends that nobody awaits


def _arrives(message: Message, deadline: float) -> bool:
    try:
        return message.wait(timedelta(seconds=max(deadline - time.monotonic(), 1e-6)))
    except CollectiveError:  # the time has run out, or the rank has exited
        return False


@private.with_private_names
class Message(dist.Work):
    """Also the Subject of its wait."""

    when_over: Callable[[], None] | None = None

    def __init__(
        self,
        mailbox: Mailbox,
        peer: int | None,
        tag: int,
        request: MPI.Request,
        buffer: np.ndarray,
        target: torch.Tensor | None,
        config: Config | None,
    ) -> None:
        super().__init__()
        self.mailbox, self._peer, self._tag, self.target = mailbox, peer, tag, target
        self._request, self._buffer, self._status = request, buffer, MPI.Status()
        self._timeout = (config or default_config()).timeout
        self._error: CollectiveError | None = None
        self._peer_has_exited = False
        _in_flight.add(self)

    @property
    def outputs(self) -> list[torch.Tensor]:
        return [] if self.target is None else [self.target]

    def is_completed(self) -> bool:
        if self in _in_flight:
            try:
                if not self._request.Test(self._status):
                    return False
                self._deliver()
            except MPI.Exception as error:
                self._error = CollectiveError(f"{self.headline()} failed in MPI: {error}")
            _in_flight.discard(self)
            if self.when_over and not self._error:
                self.when_over()
        return True

    def _deliver(self) -> None:
        if (target := self.target) is None:
            return
        if (nbytes := self._status.Get_count() - _TRAILER.itemsize) != target.nbytes:
            self._error = CollectiveMismatch(
                f"{self.headline()} got {nbytes} bytes for a tensor of {target.nbytes}"
            )
        elif (tag := self._buffer[nbytes:].view(_TRAILER)[0]) != self._tag:
            self._error = CollectiveMismatch(
                f"{self.headline()} got the message with tag={tag}, which this MPI library cannot "
                "tell from it; receive the two in the order of their sends, or use smaller tags"
            )
        elif nbytes:
            copy_into(target, from_numpy(self._buffer[:nbytes].view(NUMPY_DTYPES[target.dtype])))

    def wait(self, timeout: timedelta | None = None) -> bool:
        waiting.block(
            self.is_completed, self, timeout.total_seconds() if timeout else self._timeout
        )
        if self._error:
            raise self._error
        return True

    def source_rank(self) -> int:
        return self._status.Get_source()

    def headline(self) -> str:
        call = "send(dst" if self.target is None else "recv(src"
        call = (
            "monitored_barrier"
            if self._tag == _OWN_TAG
            else f"{call}={self._peer}, tag={self._tag})"
        )
        return f"{call} on group {self.mailbox.group.group_name!r}"

    def details(self) -> list[str]:
        return []

    def not_arrived(self) -> list[int]:
        return []

    def keep_mpi_moving(self) -> None:
        os.sched_yield()  # testing the request has done so

    def check_peers(self) -> None:
        if self._peer is None:
            return
        if self._peer_has_exited:  # since the last look, in which its message could arrive
            raise CollectiveError(
                f"{self.headline()} can never finish: group rank {self._peer} has exited"
            )
        peer = self.mailbox.group._channel.world_ranks[self._peer]
        self._peer_has_exited = peer in state.exited_world_ranks()
