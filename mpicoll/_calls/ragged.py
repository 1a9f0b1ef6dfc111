"""Moving messages whose lengths only their senders know, such as pickles. The call blocks.

On the window that is one operation. Elsewhere a round of heads comes first. They have a fixed size,
and a short message travels inside its head. The other messages follow in a second operation.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mpicoll import _tuning
from mpicoll._arguments import check_group_rank, integer
from mpicoll._calls import entry, planning
from mpicoll._calls.collective import Collective
from mpicoll._calls.describing import as_written, common_fields, same_shape
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.lengths import round_up
from mpicoll._model.pattern import Flow, Movement, Ragged, Spec, cut
from mpicoll._native.layout import CACHE_LINE, WORD
from mpicoll._native.memory import pool

#: Some bytes, alone or followed by buffers, which are contiguous 1-D arrays of uint8.
Message: TypeAlias = bytes | tuple[Any, ...]

_BYTE = np.dtype(np.uint8)
_NOTHING = np.empty(0, _BYTE)
#: The size of a long message, the length of a short one, and whether all of the sender's are short.
#: The rest of a head is room for a short message.
_HEAD_FIELDS = struct.Struct("=qH?")


class Routing(NamedTuple):
    """Who sends to whom in a kind of call."""

    call: str
    #: The name of the call's root. Only a "src" sends, and only a "dst" receives.
    root_name: Literal["src", "dst", ""]
    #: Whether a sender has a message for each rank, and not one for all who receive.
    is_personal: bool

    def checked_root(self, given: Any, size: int) -> int:
        if type(given) is int and 0 <= given < size:
            return given
        root = integer(self.call, self.root_name, given)
        check_group_rank(self.call, self.root_name, root, size)
        return root

    def senders(self, root: int, size: int) -> range:
        return range(root, root + 1) if self.root_name == "src" else range(size)

    def receivers(self, root: int, size: int) -> range:
        return range(root, root + 1) if self.root_name == "dst" else range(size)

    def agreed(self, root: int, note: str, sizes: tuple[int, ...] = ()) -> str:
        root_text = self.root_name and f"{self.root_name}={root}"
        return ", ".join(filter(None, (root_text, note, f"sizes={list(sizes)}" if sizes else "")))


def move(
    routing: Routing,
    messages: tuple[Message, ...],
    group: ProcessGroup,
    tag: str,
    config: Config | None,
    root: int = 0,
    note: str = "",
    sizes: tuple[int, ...] = (),
) -> Sequence[Message]:
    """Gives a message from each sender, or none.

    `note` and `sizes` are what else the ranks must agree on.
    """
    channel = group._channel
    since = channel.started
    try:  # `keeping_step` would add a tenth to a small call
        found: Sequence[Message] | None = entry.start_if_planned(
            _ON_WINDOW, _NOTHING, messages, group, tag, config, routing, root, note, sizes
        )
        if found is not None:
            return found
        call = group, tag, config, routing, root, note, sizes
        if is_one_operation(routing, group, tag, config, root, note, sizes):
            return entry.start_into(_ON_WINDOW, _NOTHING, messages, *call)  # type: ignore[no-any-return]
        return _after_heads(messages, *call)
    except BaseException as error:
        channel.note_failure(since, error)
        raise


def is_one_operation(
    routing: Routing, group: ProcessGroup, tag: str, config: Config | None, root: int, *notes: Any
) -> bool:
    agreed = "" if group._channel.is_open else routing.agreed(root, *notes)
    return planning.may_block_on_window(routing.call, agreed, group, tag, config)


def _describe_on_window(
    spec: Spec, group: ProcessGroup, routing: Routing, root: int, *notes: Any
) -> Ragged:
    rank, size = group.rank(), group.size()
    return Ragged(
        **common_fields(routing.call, spec, group),
        agreed=routing.agreed(root, *notes),
        senders=routing.senders(root, size) if rank in routing.receivers(root, size) else range(0),
        message=rank if routing.is_personal else 0,
    )


def _after_heads(
    messages: tuple[Message, ...],
    group: ProcessGroup,
    tag: str,
    config: Config | None,
    routing: Routing,
    root: int,
    note: str,
    sizes: tuple[int, ...],
) -> Sequence[Message]:
    channel = group._channel
    head, senders, is_receiver = _heads_of(routing, root, channel.rank, channel.size)
    room = head.size - _HEAD_FIELDS.size
    sent = [0 if type(x) is bytes and len(x) <= room else _packed_bytes(x) for x in messages]
    is_done, heads = not any(sent), []
    for message, nbytes in zip(messages, sent, strict=True):
        inline = b"" if nbytes else message
        heads.append(head.pack(nbytes, len(inline), is_done, inline))
    own, arrived = np.frombuffer(b"".join(heads), _BYTE), np.empty(senders * head.size, _BYTE)
    entry.start_into(_HEADS, own, (arrived,), group, tag, config, routing, root, note, sizes).wait()

    found, received, is_over = [], [], True
    for nbytes, length, is_sender_done, inline in head.iter_unpack(arrived.data):
        is_over &= is_sender_done
        if is_receiver:
            found.append(inline[:length])
            received.append(nbytes)
    if is_over:
        return found

    packed, block = pool.empty((sum(sent),), _BYTE), pool.empty((sum(received),), _BYTE)
    for message, start, nbytes in zip(messages, _starts(sent), sent, strict=False):
        if nbytes:
            _pack(message, packed[start:])
    options = (
        group,
        tag,
        planning.for_temporary(config, len(packed) // max(len(sent), 1)),
        routing,
        root,
        note,
    )
    entry.start_into(_BODIES, packed, (block,), *options, sent, received).wait()
    return [
        _unpack(block, start) if nbytes else short
        for short, start, nbytes in zip(found, _starts(received), received, strict=False)
    ]


@functools.lru_cache
def _heads_of(routing: Routing, root: int, rank: int, size: int) -> tuple[struct.Struct, int, bool]:
    """The layout of a head, how many arrive, and whether their messages are for this rank."""
    senders = len(routing.senders(root, size))
    # A rank's heads together ride with the greeting between nodes, unless the group is wide.
    share = _tuning.GREETING_BYTES // (size if routing.is_personal else senders) // WORD * WORD
    room = min(max(share, 2 * WORD), _tuning.HEAD_BYTES) - _HEAD_FIELDS.size
    head = struct.Struct(f"{_HEAD_FIELDS.format}{room}s")
    return head, senders, rank in routing.receivers(root, size)


def _starts(lengths: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(lengths, initial=0))


# A packed message has the number of its parts, their lengths, and then each at a cache line.


def _parts(message: Message) -> tuple[Any, ...]:
    return (message,) if isinstance(message, bytes) else message


def _lengths(message: Message) -> list[int]:
    return list(map(len, _parts(message)))


def _offsets(lengths: Sequence[int]) -> list[int]:
    """That of each part, and of the end."""
    sizes = (1 + len(lengths)) * WORD, *lengths
    return list(itertools.accumulate(round_up(nbytes, CACHE_LINE) for nbytes in sizes))


def _packed_bytes(message: Message) -> int:
    return _offsets(_lengths(message))[-1]


def _pack(message: Message, target: np.ndarray) -> None:
    lengths = _lengths(message)
    struct.pack_into(f"={1 + len(lengths)}q", target.data, 0, len(lengths), *lengths)
    for part, offset in zip(_parts(message), _offsets(lengths), strict=False):
        target[offset : offset + len(part)] = np.frombuffer(part, _BYTE)


def _unpack(block: np.ndarray, start: int) -> Message:
    (count,) = struct.unpack_from("=q", block.data, start)
    lengths = struct.unpack_from(f"={count}q", block.data, start + WORD)
    places = zip(_offsets(lengths), lengths, strict=False)
    first, *buffers = (block[start + offset : start + offset + n] for offset, n in places)
    if not buffers:
        return first.tobytes()
    # A small view would keep the whole block alive.
    return first.tobytes(), *(x if 2 * len(x) > len(block) else x.copy() for x in buffers)


def _movement(
    spec: Spec,
    group: ProcessGroup,
    routing: Routing,
    root: int,
    agreed: str,
    receivers: range,
    sent: Sequence[int],
    received: Sequence[int],
) -> Movement:
    senders, total = routing.senders(root, group.size()), (sum(received),)
    is_to_all, is_from_all = len(receivers) == group.size(), routing.root_name != "src"
    if is_to_all and not routing.is_personal:
        flow = Flow.ALL_GATHER if is_from_all else Flow.BROADCAST
    else:
        flow = Flow.ALL_TO_ALL if is_to_all and is_from_all else Flow.FEW_TO_FEW
    boxes = cut(spec.shape, 0, sent) * (1 if routing.is_personal else len(receivers))
    return Movement(
        **common_fields(routing.call, spec, group),
        agreed=agreed,
        outputs=(Spec(total, _BYTE),),
        uniform=False,
        flow=flow,
        sends={rank: [box] for rank, box in zip(receivers, boxes, strict=False)},
        receives={rank: [box] for rank, box in zip(senders, cut(total, 0, received), strict=False)},
    )


def _describe_heads(
    spec: Spec, group: ProcessGroup, routing: Routing, root: int, *notes: Any
) -> Movement:
    """Every rank gets the heads of a gather, to learn whether a second operation follows."""
    size, senders = group.size(), routing.senders(root, group.size())
    nbytes = _heads_of(routing, root, group.rank(), size)[0].size
    sent = [nbytes] * (size if routing.is_personal else 1) * (group.rank() in senders)
    agreed = routing.agreed(root, *notes)
    return _movement(spec, group, routing, root, agreed, range(size), sent, [nbytes] * len(senders))


def _describe_bodies(
    spec: Spec, group: ProcessGroup, routing: Routing, root: int, note: str, *lengths: Any
) -> Movement:
    agreed = routing.agreed(root, f"{note}, long messages" if note else "long messages")
    receivers = routing.receivers(root, group.size())
    return _movement(spec, group, routing, root, agreed, receivers, *lengths)


def _check_bodies(routing: Routing, root: int, note: str, sent: Any, received: Any) -> Any:
    return routing, root, note, tuple(sent), tuple(received)


_ON_WINDOW = Collective("messages", as_written, _describe_on_window, same_shape, adjoint=None)
_HEADS = Collective("heads of messages", as_written, _describe_heads, same_shape, adjoint=None)
_BODIES = Collective("long messages", _check_bodies, _describe_bodies, same_shape, adjoint=None)
