import pytest

from tests.support import jobs
from tests.worlds import MPICH_OVER_TCP


@pytest.fixture
def over_tcp():
    """Settings under which MPICH takes the ranks for two nodes, with only TCP between them."""
    if not jobs.is_mpich():
        pytest.skip("only MPICH takes one machine for two nodes")
    return {**MPICH_OVER_TCP, "MPIR_CVAR_NUM_CLIQUES": "2", "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}
