"""Waiting for all ranks of a group."""

from __future__ import annotations

import numpy as np

from mpicoll._calls import entry
from mpicoll._calls.collective import Collective
from mpicoll._calls.describing import as_written, common_fields, same_shape
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Flow, Movement, Spec

_NOTHING = np.empty(0, np.uint8)
_NO_RESULT = (_NOTHING,)


def barrier(group: GroupLike, tag: str = "", *, config: Config | None = None) -> None:
    """Block until every rank of the group has made this call.

    Parameters
    ----------
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Raises
    ------
    CollectiveError
        If another rank has failed or made a different call, or the timeout has passed.

    Examples
    --------
    >>> barrier(WORLD, tag="output written")
    """
    entry.start_into(BARRIER, _NOTHING, _NO_RESULT, group, tag, config).wait()


def plan_barrier(
    group: GroupLike, tag: str = "", *, config: Config | None = None, out: entry.Binding
) -> None:
    entry.launch(BARRIER, _NOTHING, out, group, tag, config)


def _describe(spec: Spec, group: ProcessGroup) -> Movement:
    fields = common_fields("barrier", spec, group)
    return Movement(**fields, agreed="", outputs=(spec,), flow=Flow.BARRIER, sends={}, receives={})


BARRIER = Collective("barrier", as_written, _describe, same_shape, adjoint=None)
