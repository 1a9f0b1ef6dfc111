"""A pytest plugin. Rank 0 lists each test as it begins, and a later run goes on after those."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import mpicoll


def _path() -> Path:
    return Path(os.environ["TEST_JOURNAL"])


def pytest_collection_modifyitems(items: list[Any]) -> None:
    begun = _path().read_text().splitlines()
    items[:] = [item for item in items if item.nodeid not in begun]


def pytest_runtest_setup(item: Any) -> None:
    if has_peers := item.config.getoption("--with-mpi"):
        mpicoll.barrier(mpicoll.WORLD)  # or a failure might be laid to the next test
    if not (has_peers and mpicoll.WORLD.rank()):
        with _path().open("a") as journal:
            print(item.nodeid, file=journal)
