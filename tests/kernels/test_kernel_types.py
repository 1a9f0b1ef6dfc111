"""mypy tells apart the addresses, objects and counts that are all int64 to Numba."""

import re
import sys

import pytest

from tests.support import jobs

KERNEL = """\
from mpicoll._native import layout
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import copy_bytes, record_at, words
from mpicoll._native.word_types import Address, Object

_fold_at = record_at(layout.Fold)


def kernel(handle: Object, fields: Address, count: int) -> None:
    operation, step = py.operation_at(handle), _fold_at(fields)
    copy_bytes(operation.step + count, fields, step.items)
    operation.inputs = py.new_tuple(py.size_of(operation.outputs))
    py.new_tuple(handle)  # an object for a count
    py.new_tuple(operation.inputs)  # likewise, from a field
    py.release(count)  # a count for an object
    py.release(fields)  # an address for an object
    words(handle)  # an object for an address
    copy_bytes(fields, step.items, step.kernel)  # an address and a count, swapped
    operation.plan = count  # a count in a field that holds an object
    operation.progress = handle  # the reverse
    operation.step = count  # a count in a field that holds an address
    step.itmes  # a field that the step lacks
"""


def test_mypy_refuses_each_confusion_and_nothing_else(tmp_path):
    pytest.importorskip("mypy")
    path = tmp_path / "kernel.py"
    path.write_text(KERNEL)
    job = jobs.run([sys.executable, "-m", "mypy", path], cwd=jobs.ROOT, timeout=600)
    refused = set(map(int, re.findall(r"kernel\.py:(\d+): error", job.stdout)))
    marked = {number for number, line in enumerate(KERNEL.splitlines(), 1) if "  # " in line}
    assert refused == marked, job.output
