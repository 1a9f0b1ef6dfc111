"""torch.distributed's send and recv, as MPI messages."""

from __future__ import annotations

import functools
import os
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
from mpicoll._process import session
from mpicoll._tuning import MAX_COUNT
from mpicoll.torch._memory import finished, from_numpy, to_numpy

_LARGEST_TAG = 32767  # what every MPI library allows

# Requests do not keep their buffers alive, and the caller may drop a Message.
_in_flight: set[Message] = set()


class Mailbox:
    """A communicator on which the caller's tags cannot meet those of the collectives."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self.comm = group, group._channel.comm.Dup()

    @staticmethod
    @functools.cache
    def of(group: ProcessGroup) -> Mailbox:
        return Mailbox(group)

    def send(self, tensor: torch.Tensor, dst: int, tag: int, config: Config | None) -> Message:
        self._check("send", tensor, dst, tag)
        buffer = np.array(to_numpy("send", tensor), order="C")
        request = self.comm.Isend(_as_bytes(buffer), dst, tag)
        return Message(self, f"send(dst={dst}, tag={tag})", dst, request, buffer, None, config)

    def receive(
        self, tensor: torch.Tensor, src: int | None, tag: int, config: Config | None
    ) -> Message:
        self._check("recv", tensor, src, tag)
        buffer = np.empty_like(to_numpy("recv", tensor), order="C")
        request = self.comm.Irecv(_as_bytes(buffer), MPI.ANY_SOURCE if src is None else src, tag)
        target = finished("recv", tensor)
        return Message(self, f"recv(src={src}, tag={tag})", src, request, buffer, target, config)

    def _check(self, call: str, tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        if peer is not None:
            check_group_rank(call, "dst" if call == "send" else "src", peer, self.group.size())
        if not 0 <= tag <= _LARGEST_TAG:
            raise ValueError(f"{call}: tag={tag} must be from 0 to {_LARGEST_TAG}")
        if tensor.nbytes > MAX_COUNT:
            raise ValueError(f"{call}: the tensor has {tensor.nbytes} bytes; split it below 2 GiB")
        for message in list(_in_flight):
            if message.target is None:
                message.is_completed()  # frees the buffers of sends that nobody awaits


def _as_bytes(contiguous: np.ndarray) -> np.ndarray:
    return contiguous.reshape(-1).view(np.uint8)


class Message(dist.Work):
    """Also the Subject of its wait."""

    def __init__(
        self,
        mailbox: Mailbox,
        call: str,
        peer: int | None,
        request: MPI.Request,
        buffer: np.ndarray,
        target: torch.Tensor | None,
        config: Config | None,
    ) -> None:
        super().__init__()
        self._group, self._call, self._peer, self.target = mailbox.group, call, peer, target
        self._request, self._buffer, self._status = request, buffer, MPI.Status()
        self._timeout = (config or default_config()).timeout
        self._error: CollectiveError | None = None
        self._peer_has_exited = False
        _in_flight.add(self)

    def is_completed(self) -> bool:
        if self in _in_flight:
            try:
                if not self._request.Test(self._status):
                    return False
                self._deliver()
            except MPI.Exception as error:
                self._error = CollectiveError(f"{self.headline()} failed in MPI: {error}")
            _in_flight.discard(self)
        return True

    def _deliver(self) -> None:
        if self.target is None:
            return
        if (nbytes := self._status.Get_count()) != self._buffer.nbytes:
            self._error = CollectiveMismatch(
                f"{self.headline()} got {nbytes} bytes for a tensor of {self._buffer.nbytes}"
            )
            return
        with torch.inference_mode():
            self.target.data.copy_(from_numpy(self._buffer))

    def wait(self, timeout: timedelta | None = None) -> bool:
        waiting.block(
            self.is_completed, self, timeout.total_seconds() if timeout else self._timeout
        )
        if self._error:
            raise self._error
        return True

    def _source_rank(self) -> int:
        return self._status.Get_source()

    def headline(self) -> str:
        return f"{self._call} on group {self._group.group_name!r}"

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
        peer = self._group._channel.world_ranks[self._peer]
        self._peer_has_exited = peer in session.exited_world_ranks()
