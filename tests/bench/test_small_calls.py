import ast
import dataclasses
import inspect

import numpy as np
import pytest

import mpicoll
from mpicoll._bench.case import Settings
from mpicoll._bench.part import Effort
from mpicoll._bench.small import inputs, loops
from mpicoll._bench.small.calls import CALLS


def measure(name, config=None):
    settings = Settings(np.dtype(np.float32), config)
    (row,) = loops.SMALL_CALLS.measure(name, settings, Effort(0, crowded=True))
    return row


def test_every_public_collective_is_timed():
    functions = {name: getattr(mpicoll, name) for name in mpicoll.__all__}
    collectives = {
        function.__name__
        for function in functions.values()
        if inspect.isroutine(function) and "tag" in inspect.signature(function).parameters
    }
    trees = [ast.parse(inspect.cleandoc(call.ours)) for call in CALLS.values()]
    used = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert {"all_reduce", "barrier"} <= collectives <= used


def test_a_config_is_passed_only_if_there_is_one():
    names = {"all_reduce": lambda **keywords: keywords, "config": None}

    def keywords_of(statement):
        return next(loops.compile_loop(statement, names, yielding=True)([None]))

    assert keywords_of("out = all_reduce()") == {}
    names["config"] = "the run's"
    assert keywords_of("out = all_reduce()") == {"config": "the run's"}
    assert keywords_of("out = all_reduce(config='own')") == {"config": "own"}


def test_same_compares_values_shapes_dtypes_and_lengths():
    x = np.ones(2)
    assert loops.same([x, 1.0], (x, 1.0))
    for other in (2 * x, x[:1], x.astype(np.float32), mpicoll.AsyncCollectiveTensor(x)):
        assert not loops.same(other, x)
    assert not loops.same([x], [x, x])
    assert not loops.same(2.0, 1.0)


@pytest.mark.mpi
class TestOnRanks:
    @pytest.mark.parametrize("name", CALLS)
    def test_results_equal_the_baselines(self, name):
        assert loops.wrong_here(CALLS[name], inputs.namespace(None, 0), 3) == set()

    @pytest.mark.ranks(2)
    def test_results_with_a_config(self):
        names = inputs.namespace(mpicoll.Config(transport="mpi", copy_input=False), 0)
        assert [name for name, call in CALLS.items() if loops.wrong_here(call, names, 2)] == []

    @pytest.mark.ranks(1, 2)
    @pytest.mark.parametrize(
        "ours",
        [
            "out = all_reduce(x, 'sum', WORLD).wait() + (rank == size - 1)",
            "out = kept.setdefault(0, all_reduce(x, 'sum', WORLD).wait())",
        ],
        ids=["on one rank", "stale"],
    )
    def test_a_wrong_result_is_found(self, ours, monkeypatch):
        kept = {"kept": {}}
        monkeypatch.setattr(loops, "namespace", lambda *given: inputs.namespace(*given) | kept)
        monkeypatch.setitem(CALLS, "bad", dataclasses.replace(CALLS["all_reduce"], ours=ours))
        assert measure("bad")["wrong"] == ["mpicoll"]

    @pytest.mark.ranks(1, 2)
    @pytest.mark.parametrize("name", [name for name in CALLS if name.startswith("new_lengths")])
    def test_a_length_returns_only_after_more_than_1024_others(self, name):
        names, lengths = inputs.namespace(None, 0), []
        statement = "out = note(len(item[0] if type(item) is tuple else item))"
        feed = CALLS[name].feed
        loop = loops.Loop(statement, names | {"note": lengths.append}, feed, loops.LOOP_LENGTH)
        for version in range(5000 // loops.LOOP_LENGTH):
            loop.refill(version)
            loop.run()
        assert len(lengths) == 5000
        assert all(len(set(lengths[at : at + 2000])) == 2000 for at in range(0, 3001, 250))
