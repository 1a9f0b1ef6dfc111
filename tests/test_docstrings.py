"""The examples in the public docstrings, on two ranks."""

import doctest

import numpy as np
import pytest

import mpicoll

DOCUMENTED = [name for name in mpicoll.__all__ if name != "WORLD"]


@pytest.mark.mpi
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", DOCUMENTED)
def test_examples(name, rank):
    member, names = getattr(mpicoll, name), {**vars(mpicoll), "np": np, "rank": rank}
    tests = doctest.DocTestFinder().find(member, name, module=False, globs=names)
    assert any(test.examples for test in tests) or issubclass(member, Exception)
    for test in tests:
        for example in test.examples:
            if rank and "# on rank 0" in example.source:
                example.want = "..."
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0
