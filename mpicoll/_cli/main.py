"""Choosing a command. Nothing here starts MPI, so that help works on a login node."""

from __future__ import annotations

import argparse
import importlib
import sys

import mpicoll
from mpicoll import _mpi

_COMMANDS = {
    "bench": "time the collectives against the fastest mpi4py",
    "compile": "compile the kernels that a job will need, so that it starts at once",
    "doctor": "report on the MPI library and the machine, and run a self-test",
    "diagnose": "find where the ranks of a failed job diverged",
}


def main() -> int:
    summary = (mpicoll.__doc__ or "").partition("\n")[0]
    parser = argparse.ArgumentParser(prog="python -m mpicoll", description=summary)
    parser.add_argument("--version", action="version", version=f"mpicoll {mpicoll.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if sys.argv[1:2] == [name]:
            module = importlib.import_module(f"mpicoll._cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    options = parser.parse_args()
    try:
        status: int = options.run(options)
    except _mpi.NoLibrary as error:
        sys.exit(f"mpicoll: {error}")
    return status
