"""Waiting for all ranks of a group."""

from __future__ import annotations

import numpy as np

from mpicoll._calls.batch import outside_batch
from mpicoll._calls.launch import launch_all
from mpicoll._calls.request import Request, common_fields
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Flow, Movement, Spec


def barrier(group: GroupLike, tag: str = "", *, config: Config | None = None) -> None:
    """Block until every rank of the group has called this.

    >>> barrier(WORLD, tag="output written")
    """
    with outside_batch():
        launch_all("barrier", [_REQUEST], group, tag, config)[0].wait()


def describe_barrier(spec: Spec, group: ProcessGroup) -> Movement:
    fields = common_fields("barrier", spec, group)
    return Movement(**fields, agreed="", outputs=(spec,), flow=Flow.BARRIER, sends={}, receives={})


_REQUEST = Request(describe_barrier, np.empty(0, np.uint8), ())
