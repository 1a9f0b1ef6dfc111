"""The printed report."""

from __future__ import annotations

import sys

_LABEL_WIDTH = 14


class Report:
    """Facts are printed at once, since the next step may crash or hang. Findings come last."""

    def __init__(self, is_speaker: bool) -> None:
        self.is_speaker = is_speaker
        self.warnings: list[str] = []
        self.errors: list[str] = []

    def fact(self, label: str, *lines: str) -> None:
        text = "\n".join(lines).replace("\n", "\n" + " " * _LABEL_WIDTH)
        if self.is_speaker:
            sys.stdout.write(f"{label:<{_LABEL_WIDTH}}{text}\n")
            sys.stdout.flush()

    def finish(self) -> int:
        """The exit status. Were another rank to fail first, the launcher might cut us off."""
        for label, findings in (("warning", self.warnings), ("ERROR", self.errors)):
            for finding in findings:
                self.fact(label, finding.replace("\n  ", "\n"))
        return int(self.is_speaker and bool(self.errors))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
