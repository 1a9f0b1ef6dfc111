"""The results as text, a line at a time, so that a run shows its progress."""

from __future__ import annotations

from mpicoll._bench.results import Record
from mpicoll._bench.units import size_text, time_text

_LABEL, _TIME, _BANDWIDTH, _RIVAL = 15, 11, 10, 22
_SHOWN_SETTINGS = ("device", "dtype", "transport", "copy_input", "thread_level")


def describe_run(report: Record) -> list[str]:
    hardware, software, settings = report["hardware"], report["software"], report["settings"]
    return [
        f"mpicoll {software['mpicoll']} on {software['mpi']}: ranks={hardware['ranks']}, "
        f"nodes={hardware['nodes']}, cpus={hardware['cpus']} ({hardware['processor']})",
        ", ".join(f"{key}={settings[key]}" for key in _SHOWN_SETTINGS if key in settings),
    ]


def preamble(report: Record) -> str:
    legend = "Times are medians of the slowest rank. Above 1.00x, mpicoll is the faster."
    return "\n".join([*describe_run(report), legend])


def heading(row: Record) -> str:
    subject, *rivals = row["seconds"]
    bandwidth = "bus GB/s" if row["bus_bytes_per_second"] else ""
    return _line("size", subject, bandwidth, rivals)


def lines(row: Record) -> str:
    (_, subject), *rivals = row["seconds"].items()
    bandwidth = row["bus_bytes_per_second"]
    cells = [f"{time_text(t['median'])} {_ratio(row['speedup'][name])}" for name, t in rivals]
    gigabytes = f"{bandwidth / 1e9:.3f}" if bandwidth else ""
    text = [_line(row["label"], time_text(subject["median"]), gigabytes, cells)]
    starts = [timing["start_median"] for timing in row["seconds"].values()]
    if any(starts):
        first, *others = (time_text(start) if start else "" for start in starts)
        text.append(_line("the call", first, "", [f"{cell} {'':8}" for cell in others]))
    text += [f"  {name}: {share:.1%}" for name, share in row["shares"].items()]
    text += [f"  WRONG RESULT from {name}" for name in row["wrong"]]
    return "\n".join(text)


def mean_line(mean: Record, row: Record) -> str:
    span = f"{size_text(min(mean['bytes']))} to {size_text(max(mean['bytes']))}"
    ratios = (_ratio(mean["speedup"][n]) if n in mean["speedup"] else "" for n in row["speedup"])
    label = f"geometric mean, {span}".rjust(_LABEL + _TIME + _BANDWIDTH)
    return label + "".join(ratio.rjust(_RIVAL) for ratio in ratios)


def _ratio(speedup: float) -> str:
    return f"{speedup:7.2f}x"


def _line(label: str, time: str, bandwidth: str, rivals: list[str]) -> str:
    cells = (label.rjust(_LABEL), time.rjust(_TIME), bandwidth.rjust(_BANDWIDTH))
    return "".join((*cells, *(cell.rjust(_RIVAL) for cell in rivals))).rstrip()
