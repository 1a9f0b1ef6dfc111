"""The results as a picture: a panel of speed-ups for each part and each case."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from mpicoll._bench.case import BLOCKING, HAND_WRITTEN
from mpicoll._bench.results import Record
from mpicoll._bench.table import describe_run

_COLUMNS = 4
_COLOURS = {HAND_WRITTEN: "#0072b2", BLOCKING: "#e69f00"}
_OTHER_COLOURS = ("#009e73", "#cc79a7", "#56b4e9", "#777777")


def save(report: Record, path: Path) -> None:
    cases = [case for case in report["cases"] if case["rows"]]
    columns = max(min(len(cases), _COLUMNS), 1)
    parts = report.get("parts", [])  # a file of version 1 may have none
    rows = max(len(parts) + math.ceil(len(cases) / columns), 1)
    width = max(4.0 * columns, 12 if parts else 9)
    figure = Figure((width, 2.9 * rows + 1.2 * len(parts) + 0.8), layout="constrained")
    title = "Speed-up of mpicoll over each baseline; in the shaded part it is slower"
    figure.suptitle("\n".join([title, *describe_run(report)]), fontsize=10)
    grid = figure.add_gridspec(rows, columns)
    for row, part in enumerate(parts):
        _draw_part(figure.add_subplot(grid[row, :]), part)
    for place, case in enumerate(cases, len(parts) * columns):
        _draw(figure.add_subplot(grid[place]), case)
    figure.savefig(path, dpi=110)


def _draw_part(axes: Any, part: Record) -> None:
    labels, ratios = ([row[key] for row in part["rows"]] for key in ("label", "ratio"))
    mean = f", geometric mean {part['geometric_mean']:.2f}×" if part["geometric_mean"] else ""
    axes.set_title(part["name"] + mean, fontsize=10)
    axes.tick_params(labelsize=8)
    axes.tick_params("x", rotation=90 * (len(labels) > 6))
    axes.spines[["top", "right"]].set_visible(False)
    colours = [_COLOURS[BLOCKING if row["in_mean"] else HAND_WRITTEN] for row in part["rows"]]
    axes.bar(labels, [ratio - 1 for ratio in ratios], 0.6, bottom=1, color=colours)
    axes.margins(x=0.01)
    _scale(axes, ratios)


def _draw(axes: Any, case: Record) -> None:
    rows = case["rows"]
    axes.set_title(case["name"] + f", {rows[0]['label']}" * (len(rows) == 1), fontsize=10)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    if rows[0]["shares"]:  # a ratio of two waits would pass for a speed-up of the whole call
        _draw_shares(axes, rows)
    else:
        _draw_speedups(axes, rows)


def _draw_shares(axes: Any, rows: list[Record]) -> None:
    names = list(rows[0]["shares"])
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        shares = [row["shares"][name] for row in rows]
        places = [at - 0.4 + (index + 0.5) * width for at in range(len(rows))]
        bars = axes.bar(places, [max(share, 0) for share in shares], 0.9 * width, label=name)
        axes.bar_label(bars, [f"{share:.1%}" for share in shares], fontsize=8, padding=2)
    axes.set_xticks(range(len(rows)), [row["label"] for row in rows])
    axes.set_yticks((0, 0.5, 1), ("0%", "50%", "100%"))
    axes.set_ylim(0, 1.4)
    axes.legend(fontsize=8, frameon=False, loc="upper right")


def _draw_speedups(axes: Any, rows: list[Record]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row["speedup"]))
    spare = iter(_OTHER_COLOURS * len(names))
    colours = [_COLOURS.get(name) or next(spare) for name in names]
    if len(rows) > 1:
        _draw_lines(axes, rows, names, colours)
    else:
        _draw_bars(axes, rows[0], colours)
    _scale(axes, [speedup for row in rows for speedup in row["speedup"].values()])


def _scale(axes: Any, speedups: list[float]) -> None:
    low, high = min([1, *speedups]) / 2, max([1, *speedups]) * 2
    axes.set_yscale("log")
    axes.set_ylim(low, high)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.axhspan(low, 1, color="0.93", zorder=0)
    axes.axhline(1, color="0.3", linewidth=0.8)


def _draw_lines(axes: Any, rows: list[Record], names: list[str], colours: list[str]) -> None:
    for name, colour in zip(names, colours, strict=True):
        speedups = [row["speedup"].get(name, math.nan) for row in rows]
        axes.plot(speedups, "o-", color=colour, label=name, markersize=4)
    axes.set_xticks(range(len(rows)), [row["label"] for row in rows], rotation=45 * (len(rows) > 6))
    axes.legend(fontsize=8, frameon=False)


def _draw_bars(axes: Any, row: Record, colours: list[str]) -> None:
    names, speedups = (
        [name.replace(" ", "\n", 1) for name in row["speedup"]],
        row["speedup"].values(),
    )
    bars = axes.bar(names, [speedup - 1 for speedup in speedups], 0.6, bottom=1, color=colours)
    axes.bar_label(bars, [f"{speedup:.2f}×" for speedup in speedups], fontsize=8, padding=2)
