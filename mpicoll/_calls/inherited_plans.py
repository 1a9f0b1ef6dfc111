"""The plans that a communicator gets along with the channel of a freed one.

Planning a call takes several times as long as making a communicator. So a channel that may be taken
over keeps a few *models*: plans, under their keys without the word that stands for the group.
"""

from __future__ import annotations

import ctypes
from typing import Any

from mpicoll import _mpi
from mpicoll._calls.collective import Shared
from mpicoll._engine.plan import Plan
from mpicoll._groups.communicators import group_of_communicator
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._mpi import MPI
from mpicoll._native.layout import WORD
from mpicoll._native.sharing import copy_record
from mpicoll._process import opening, reuse

_MOST_MODELS, _LARGEST_TABLE_BYTES = 32, 16 << 10

_Word = ctypes.c_char * WORD
Label = tuple[bytes, bytes, bool]


def label_of(key: bytes, operands: bytes, given: Any) -> tuple[ProcessGroup, Label] | None:
    """The call's group, and what its model is kept under. None if it can have no model."""
    if type(given) is ProcessGroup:
        group, word = given, bytes(ctypes.c_void_p(id(given)))
    elif _mpi.is_imported() and isinstance(given, MPI.Intracomm) and given:
        group = group_of_communicator("", given)
        word = _Word.from_address(MPI._addressof(given)).raw
    else:
        return None
    # A halo names its communicator again, as a mesh, and depends on that one's shape.
    if key.count(word) != 1:
        return None
    return group, (key[WORD:].replace(word, b""), operands, group._periodic)


def inherit(group: ProcessGroup, label: Label, tag: str) -> Plan | None:
    """If a model shows that the call is sound, this opens the group."""
    channel = group._channel
    for idle in () if channel.is_open else reuse.idle_like(channel):
        if model := idle.models.get(label):
            opening.open_for_call(channel, model.pattern, tag, model.config)
            break
    if not (model := channel.models.get(label)):
        return None
    channel.check_usable()
    # A copy, since a bound call on the freed communicator must stay tied to that one.
    plan: Plan = Plan.__new__(type(model))
    copy_record(model, plan)
    plan.channel, plan.notes = channel, model.notes._replace(group=group)
    return plan


def keep_as_model(label: Label, plan: Plan) -> None:
    models = plan.channel.models
    if plan.channel.serial < 0 or plan.config.check or len(plan.table) > _LARGEST_TABLE_BYTES:
        return
    if any(isinstance(x, Shared) for part in plan.notes.parts for x in part.arguments):
        return  # it belongs to this group, and may be large
    models[label] = plan
    if len(models) > _MOST_MODELS:
        del models[next(iter(models))]
