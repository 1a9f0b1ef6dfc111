"""Run the benchmark's headline parts on several MPI libraries, and draw one figure of the ratios.

    python benchmarks/compare.py results .venv-mpich .venv-openmpi --figure docs/speedups.png

Each environment has `bin/python`, with mpicoll, and its library's `bin/mpiexec`. Every library runs
at the thread levels `single` and `multiple`. MPICH also runs as two emulated nodes with one rank on
each, which talk TCP over loopback. The reports go to the folder. Without environments, the script
only draws those that lie there.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

Report = dict[str, Any]
#: By set-up, such as "Open MPI 5.0.11", and then by thread level.
Reports = dict[str, dict[str, Report]]

PARTS = {
    "plain_calls": "Plain sums, gathers and halos, up to 16 KiB",
    "bound_calls": "Bound sums, halos and barrier in njit, up to 16 KiB",
    "large_calls": "Five collectives, 64 KiB to 16 MiB",
    "programs": "Whole programs",
}
#: Each library ignores the others' variables. Ranks are bound to cores, and stay on this machine.
ONE_NODE = {
    "HYDRA_BINDING": "core",
    "HYDRA_IFACE": "lo",
    "HYDRA_LAUNCHER": "fork",
    "I_MPI_FABRICS": "shm",
    "I_MPI_HYDRA_BOOTSTRAP": "fork",
    "I_MPI_HYDRA_IFACE": "lo",
    "OMPI_MCA_btl": "^tcp,uct,ofi,openib,usnic",
    "OMPI_MCA_pml": "ob1",
}
TWO_NODES = ONE_NODE | {
    "MPIR_CVAR_NUM_CLIQUES": "2",
    "MPIR_CVAR_CLIQUES_BY_BLOCK": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
_LEVELS = ("single", "multiple")
_LIMIT_SECONDS = 1800
_STRONGEST, _AS_IT_COMES = "#0072b2", "#b8c4cc"


def run(environment: Path, settings: dict[str, str], path: Path, flags: list[str]) -> Report:
    mpiexec, python = (environment.absolute() / "bin" / name for name in ("mpiexec", "python"))
    command = [mpiexec, "-n", "2", python, "-m", "mpicoll", "bench", "--cases=headline", *flags]
    search_path = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    variables = os.environ | search_path | settings
    subprocess.run([*command, f"--json={path}"], env=variables, check=True, timeout=_LIMIT_SECONDS)
    return json.loads(path.read_text())


def run_all(environments: list[Path], folder: Path, flags: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for environment in environments:
        for level in _LEVELS:
            name = f"{environment.resolve().name.lstrip('.')}-{level}"
            threads = {"MPI4PY_RC_THREAD_LEVEL": level}
            report = run(environment, ONE_NODE | threads, folder / f"{name}.json", flags)
            if report["software"]["mpi"].startswith("MPICH"):
                run(environment, TWO_NODES | threads, folder / f"{name}-two-nodes.json", flags)


def read(folder: Path) -> Reports:
    found = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    found.sort(key=lambda report: (report["hardware"]["nodes"], report["date"]))
    reports: Reports = {}
    for report in found:
        nodes = report["hardware"]["nodes"]
        set_up = report["software"]["mpi"] + f", {nodes} nodes" * (nodes > 1)
        reports.setdefault(set_up, {})[report["settings"]["thread_level"]] = report
    return reports


def figures(report: Report | None, name: str) -> dict[str, float]:
    """A part's `mean` and `worst` ratio to the fastest form, and its mean ratio to the `usual`."""
    for part in report["parts"] if report else ():
        if part["name"] == name and part["rows"]:
            return {
                "mean": part["geometric_mean"],
                "worst": min(row["ratio"] for row in part["rows"]),
                "usual": part["usual_geometric_mean"],
            }
    return {}


def table(reports: Reports) -> str:
    lines = [
        "| Work | Library | Strongest baseline (worst case) | The same at `multiple` "
        "| mpi4py as it comes |",
        "|---|---|--:|--:|--:|",
    ]
    for name, title in PARTS.items():
        for set_up, by_level in reports.items():
            single, multiple = (figures(by_level.get(level), name) for level in _LEVELS)
            cells = [
                "{mean:.2f} ({worst:.2f})".format(**x) if x else "" for x in (single, multiple)
            ]
            cells.append(f"{multiple['usual']:.2f}" if multiple else "")
            lines.append(f"| {title} | {set_up} | {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(reports: Reports, path: Path) -> None:
    figure = Figure((10, 1.9 + 1.1 * len(reports)), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True).ravel()
    for axes, (name, title) in zip(panels, PARTS.items(), strict=True):
        axes.set_title(title, fontsize=10, loc="left")
        for place, by_level in enumerate(reports.values()):
            if single := figures(by_level.get("single"), name):
                _bar(
                    axes, place - 0.2, single["mean"], _STRONGEST, "against the strongest baseline"
                )
                axes.plot(
                    single["worst"], place - 0.2, "k|", label="worst case against the strongest"
                )
            if multiple := figures(by_level.get("multiple"), name):
                _bar(
                    axes, place + 0.2, multiple["usual"], _AS_IT_COMES, "against mpi4py as it comes"
                )
        axes.axvline(1, color="0.3", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    _scale(panels[0], list(reports))
    handles = dict(zip(*reversed(panels[-1].get_legend_handles_labels()), strict=True))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, frameon=False)
    some = next(report for by_level in reports.values() for report in by_level.values())
    where = "{ranks} ranks of an {processor}".format(**some["hardware"])
    figure.suptitle(f"mpicoll's speed as a multiple of MPI's: geometric means on {where}")
    figure.savefig(path, dpi=130)


def _bar(axes: Any, place: float, ratio: float, colour: str, label: str) -> None:
    axes.barh(place, ratio - 1, 0.38, left=1, color=colour, label=label)
    where = {"xytext": (4, 0), "textcoords": "offset points", "va": "center"}
    axes.annotate(f"{ratio:.2f}×", (max(ratio, 1), place), fontsize=9, **where)


def _scale(axes: Any, set_ups: list[str]) -> None:
    """The panels share both axes."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [2.0**power for power in range(-6, 7)]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(min(low, 0.5), max(1.3 * high, 2))
    axes.set_yticks(range(len(set_ups)), set_ups)
    axes.set_ylim(len(set_ups) - 0.5, -0.5)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the JSON reports")
    parser.add_argument("environments", type=Path, nargs="*", help="one for each MPI library")
    parser.add_argument("--figure", type=Path, help="default: speedups.png in the folder")
    options, flags = parser.parse_known_args()  # the others are the benchmark's, as --seconds=1
    for environment in options.environments:
        if not (environment / "bin/mpiexec").exists():
            parser.error(f"{environment} has no bin/mpiexec; install an MPI library into it")
    run_all(options.environments, options.folder, flags)
    if not (reports := read(options.folder)):
        parser.error(f"{options.folder} holds no report; name an environment to run")
    print(table(reports))
    for set_up, by_level in reports.items():
        if any(report["hardware"]["is_busy"] for report in by_level.values()):
            print(f"WARNING: the machine was busy while {set_up} ran.")
    draw(reports, options.figure or options.folder / "speedups.png")


if __name__ == "__main__":
    main()
