"""Arithmetic on Lengths, against the same on integers."""

import operator

import pytest

from mpicoll._model.digests import digest_of_text
from mpicoll._model.lengths import Formulas, Operator, larger, resolved, round_up

FUNCTIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.xor),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne, larger),
    round_up,
]


def serves(formulas, operands):
    values = formulas.evaluate(operands)
    return all(values[line[1]] for line in formulas.lines if line[0] == Operator.REQUIRE)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_formulas_repeat_the_arithmetic(function, rng):
    formulas = Formulas([7, 3])
    a, b = formulas.operands
    results = function(a, b), function(a, 4), function(9, b), function(a, 1)
    for x, y in rng.integers(1, 12, (50, 2)).tolist():
        expected = function(x, y), function(x, 4), function(9, y), function(x, 1)
        assert resolved(results, formulas.evaluate([x, y])) == expected
        assert serves(formulas, [x, y])


def test_whatever_a_length_decides_is_required_of_later_calls():
    formulas = Formulas([7, 3, 2])
    a, b, _ = formulas.operands
    assert a > 5
    assert "abcd"[b] == "d"
    assert serves(formulas, [6, 3, 99])
    assert not serves(formulas, [5, 3, 2])
    assert not serves(formulas, [7, 2, 2])


def test_a_digest_is_the_same_with_operands_as_without():
    formulas = Formulas([1, 2])
    digest = digest_of_text(f"sizes={formulas.operands}, dtype=float64")
    seen = set()
    for sizes in ([1, 2], [2, 1], [0, 3], [-1, 2**39]):
        seen.add(value := resolved(digest, formulas.evaluate(sizes)))
        assert value == digest_of_text(f"sizes={sizes}, dtype=float64")
    assert len(seen) == 4
