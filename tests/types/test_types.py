"""What `mypy --strict` makes of a user's programs, and what their annotations do at run time."""

import importlib.util
import shutil
import sys
from pathlib import Path
from typing import get_args, get_origin

import numpy as np
import pytest

import mpicoll
from mpicoll._calls import reduce_op
from tests.support import jobs

#: Before NumPy 2.4, ndarray has these names, mostly just to say that they have been removed.
OBSOLETE = {"itemset", "newbyteorder", "ptp", "tostring"}


def program_that_reads_every_member():
    """A loop adds most members of a lazy result, so `_hints.pyi` has to repeat their names."""
    members = vars(mpicoll.AsyncCollectiveTensor).keys() & vars(np.ndarray).keys() - OBSOLETE
    head = "import mpicoll\ntotal = mpicoll.all_reduce(1, 'sum', mpicoll.WORLD)\n"
    return head + "".join(f"total.{name}\n" for name in sorted(members))


def test_mypy_accepts_the_examples_and_reports_each_mistake(tmp_path):
    pytest.importorskip("mypy")
    has_torch = importlib.util.find_spec("torch")
    for path in [*Path(__file__).parent.glob("with_*.py"), *jobs.ROOT.glob("examples/*.py")]:
        if has_torch or "import torch" not in path.read_text():
            shutil.copy(path, tmp_path)
    (tmp_path / "members.py").write_text(program_that_reads_every_member())
    # From another folder, mypy sees mpicoll as an installed package, and none of our settings.
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "--cache-dir=/dev/null"]
    jobs.run([*command, "."], cwd=tmp_path, timeout=600).succeeded()


def test_the_literal_has_every_name_of_an_op():
    assert set(get_args(reduce_op.OpName)) == set(reduce_op._BY_NAME)


@pytest.mark.parametrize("kind", [mpicoll.AsyncCollectiveTensor, mpicoll.BoundCall])
def test_a_generic_class_takes_its_argument_at_run_time(kind):
    annotation = kind[np.ndarray]
    assert (get_origin(annotation), get_args(annotation)) == (kind, (np.ndarray,))
    assert get_args(annotation | None) == (annotation, type(None))


def test_types_give_a_lazy_result_no_base_class():
    assert mpicoll.AsyncCollectiveTensor.__bases__ == (object,)
