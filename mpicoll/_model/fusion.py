"""Joining the patterns of several calls into one operation."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, cast

from mpicoll._model.digests import digest_of_text
from mpicoll._model.pattern import Box, Flow, Messages, Movement, Pattern, Reduction

_MEMBERS_NAMED = 3


def kinship(pattern: Pattern) -> Hashable:
    """Patterns can be fused if this is equal. Any two ranks group their calls alike by it."""
    if isinstance(pattern, Reduction):
        occupied = tuple(bool(part) for part in pattern.parts)
        return pattern.op, pattern.dtype, pattern.spread, occupied
    if pattern.is_among_neighbours or not isinstance(pattern, Movement):
        return type(pattern).__name__
    root = tuple(map(int, pattern.receives)) if pattern.flow is Flow.BROADCAST else None
    return pattern.flow, pattern.outputs[0].dtype, root


def fuse(name: str, members: Sequence[Pattern]) -> Pattern:
    """One pattern over the members' inputs and outputs, each list joined in order."""
    first_input, first_output, inputs, outputs = [], [], 0, 0
    for member in members:
        first_input.append(inputs)
        first_output.append(outputs)
        inputs, outputs = inputs + len(member.inputs), outputs + len(member.outputs)
    changes: dict[str, Any] = {
        "name": name,
        "agreed": _summary(members),
        "local": "",
        "inputs": tuple(spec for member in members for spec in member.inputs),
        "outputs": tuple(spec for member in members for spec in member.outputs),
        "paired": frozenset(
            index + shift
            for member, shift in zip(members, first_input, strict=True)
            for index in member.paired
        ),
        "prologues": tuple(
            prologue._replace(
                sources=tuple(index + shift for index in prologue.sources),
                target=prologue.target + shift,
            )
            for member, shift in zip(members, first_input, strict=True)
            for prologue in member.prologues
        ),
        "epilogues": tuple(
            epilogue._replace(outputs=tuple(index + shift for index in epilogue.outputs))
            for member, shift in zip(members, first_output, strict=True)
            for epilogue in member.epilogues
        ),
    }
    for field in ("fills", "blanks"):
        changes[field] = tuple(
            (value, *_renumber([box], shift))
            for member, shift in zip(members, first_output, strict=True)
            for value, box in getattr(member, field)
        )
    if isinstance(members[0], Reduction):
        reductions = cast(Sequence[Reduction], members)
        parts = _join((dict(enumerate(member.parts)) for member in reductions), first_input)
        changes["parts"] = tuple(parts.values())
        changes["targets"] = tuple(
            target + shift
            for member, shift in zip(reductions, first_output, strict=True)
            for target in member.targets
        )
    else:
        movements = cast(Sequence[Movement], members)
        changes["sends"] = _join((member.sends for member in movements), first_input)
        changes["receives"] = _join((member.receives for member in movements), first_output)
    return dataclasses.replace(members[0], **changes)


def _renumber(boxes: list[Box], shift: int) -> list[Box]:
    return [box._replace(array=box.array + shift) for box in boxes]


def _join(messages: Iterable[Messages], shifts: list[int]) -> Messages:
    joined: Messages = {}
    for own, shift in zip(messages, shifts, strict=True):
        for peer, boxes in own.items():
            joined.setdefault(peer, []).extend(_renumber(boxes, shift))
    return joined


def _summary(members: Sequence[Pattern]) -> str:
    """A short text that still changes whenever any member does."""
    calls = [f"{member.name}({member.agreed})" for member in members]
    if len(calls) <= _MEMBERS_NAMED:
        return ", ".join(calls)
    digest = digest_of_text("".join(calls))
    return f"{len(calls)} calls with digest {digest}: {', '.join(calls[:_MEMBERS_NAMED])}, ..."
