"""Five collectives from 64 KiB to 16 MiB, into an ordinary `out` or in place."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from mpicoll._bench import harness, part
from mpicoll._bench.case import KIB, MIB, SUBJECT, Contender, Settings, Trial, equal_to
from mpicoll._bench.collectives import FIVE, Collective
from mpicoll._bench.part import BASELINE, Effort, Part
from mpicoll._bench.results import Record
from mpicoll._bench.units import size_text
from mpicoll._config import Config, default_config

SIZES = (64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB)
#: A turn has as many calls as move this much, so that a round lasts a few milliseconds.
_TURN_BYTES = 512 * KIB
_UNCOPIED = "copy_input=False"


def trial(collective: Collective, config: Config | None) -> Trial:
    uncopied = dataclasses.replace(config or default_config(), copy_input=False)
    calls = {
        SUBJECT: collective.ours(config, collective.out),
        BASELINE: collective.blocking(),
        _UNCOPIED: collective.ours(uncopied, collective.out),
    }
    if collective.in_place is not None:
        calls[f"{SUBJECT} in place"] = collective.ours(config, collective.in_place)
        calls["in place"] = collective.blocking_in_place()
    contenders = [Contender(name, call) for name, call in calls.items()]
    return Trial(contenders, collective.ramp.rewrite, equal_to(collective.expected))


def _measure(name: str, settings: Settings, effort: Effort) -> Iterator[Record]:
    for nbytes in SIZES:
        timed = trial(FIVE[name](nbytes, settings.dtype), settings.config)
        measured = harness.measure(timed, effort.seconds, max(_TURN_BYTES // nbytes, 1))
        details = {"bytes": nbytes, "uncopied_ratio": measured.ratio(SUBJECT, _UNCOPIED)}
        label = f"{name}, {size_text(nbytes)}"
        yield part.row(name, label, measured, 1, aside=(_UNCOPIED,), details=details)


LARGE_CALLS = Part(
    "large_calls",
    "five collectives into an ordinary out, against blocking and in-place mpi4py",
    tuple(FIVE),
    _measure,
)
