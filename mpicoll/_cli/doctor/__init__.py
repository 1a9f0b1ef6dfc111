"""`python -m mpicoll doctor`: what a job started this way would get, and whether it works."""

from mpicoll._cli.doctor.command import add_arguments, run

__all__ = ["add_arguments", "run"]
