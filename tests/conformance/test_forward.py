import pytest

from tests.conformance import cases


def _parameter(case):
    return pytest.param(case, id=case["id"], marks=pytest.mark.ranks(case["world"]))


@pytest.mark.mpi
@pytest.mark.parametrize("case", [_parameter(case) for case in cases.CASES])
def test_result_equals_pytorchs(case, rank, config):
    inputs = [cases.to_numpy(tensor) for tensor in case["inputs"][rank]]
    results = cases.call(case, inputs, rank, config=config)
    for result, recorded in zip(results, case["outputs"][rank], strict=True):
        cases.assert_matches(case, result.wait(), recorded)


@pytest.mark.mpi
@pytest.mark.ranks(4)
@pytest.mark.parametrize("world", [2, 3])
def test_smaller_worlds_on_part_of_this_one(world, rank):
    """Their ranks straddle the nodes when this world spans two."""
    members = [0, 2, 3][:world]
    selected = [case for case in cases.CASES if case["world"] == world]
    for case in selected if rank in members else ():
        own = members.index(rank)
        inputs = [cases.to_numpy(tensor) for tensor in case["inputs"][own]]
        results = cases.call(case, inputs, own, members=members)
        for result, recorded in zip(results, case["outputs"][own], strict=True):
            cases.assert_matches(case, result.wait(), recorded)


def test_no_case_is_missing():
    assert len({case["id"] for case in cases.CASES}) == 318
