import pytest

from tests.conformance import cases


@pytest.mark.mpi
@pytest.mark.ranks(2, 4)
def test_results_equal_pytorchs(cupy, route, rank, size):
    """A world of four also plays the cases of three ranks."""
    played = 0
    for world, members in [(size, None)] + [(3, [0, 2, 3])] * (size == 4 and rank != 1):
        own = members.index(rank) if members else rank
        for case in (case for case in cases.CASES if case["world"] == world):
            inputs = [cupy.asarray(cases.to_numpy(tensor)) for tensor in case["inputs"][own]]
            results = cases.call(case, inputs, own, members=members, config=route)
            for result, recorded in zip(results, case["outputs"][own], strict=True):
                assert isinstance(result.wait(), cupy.ndarray)
                cases.assert_matches(case, result.numpy(), recorded)
            played += 1
    assert played
