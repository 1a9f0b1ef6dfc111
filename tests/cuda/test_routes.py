import pytest

from mpicoll._transports import device_routes
from mpicoll._transports.device_routes import Library, Policy

REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce", "scan")


@pytest.fixture
def policy_on(monkeypatch):
    def policy(family, is_cuda_aware, choice=""):
        monkeypatch.setattr(device_routes, "library", lambda: Library(family, is_cuda_aware))
        monkeypatch.setenv(device_routes.VARIABLE, choice)
        return device_routes.own_policy()

    return policy


@pytest.mark.parametrize("choice", ["auto", *device_routes.ROUTES])
@pytest.mark.parametrize("operation", REDUCTIONS)
def test_open_mpi_never_reduces_device_buffers(choice, operation):
    assert "direct" not in {Policy("Open MPI", choice).route(operation, n) for n in (1, 4, 64)}


@pytest.mark.parametrize(
    ("family", "choice", "operation", "size", "has_built_in_op", "expected"),
    [
        ("MPICH", "auto", "all_reduce", 64, True, "direct"),
        ("MPICH", "auto", "all_reduce", 4, False, "moved"),
        ("MPICH", "direct", "all_reduce", 5, False, "staged"),
        ("Open MPI", "auto", "all_reduce", 4, True, "moved"),
        ("Open MPI", "auto", "all_reduce", 5, True, "staged"),
        ("Open MPI", "auto", "reduce_scatter", 64, True, "moved"),
        ("Open MPI", "moved", "all_reduce", 64, True, "moved"),
        ("Open MPI", "direct", "all_gather", 2, True, "direct"),
        ("other", "auto", "all_to_all", 2, True, "moved"),
        ("other", "direct", "all_reduce", 2, True, "direct"),
    ],
)
def test_the_table(family, choice, operation, size, has_built_in_op, expected):
    assert Policy(family, choice).route(operation, size, has_built_in_op) == expected


@pytest.mark.parametrize("is_cuda_aware", [False, None])
def test_staging_is_the_default_when_in_doubt(policy_on, is_cuda_aware):
    assert policy_on("MPICH", is_cuda_aware) == device_routes.STAGED
    assert device_routes.report()[-1] == "route of device arrays: staged"


def test_a_choice_is_refused_only_if_it_is_known_to_crash(policy_on):
    assert policy_on("other", None, "Moved") == Policy("other", "moved")
    with pytest.raises(ValueError, match="MPICOLL_CUDA_ROUTE='direct' would crash"):
        policy_on("MPICH", False, "direct")
    assert "would crash" in device_routes.report()[-1]


def test_the_report_gives_each_operations_route(policy_on):
    policy_on("Open MPI", True)
    assert device_routes.report() == [
        "CUDA-aware MPI: yes",
        "route of all_reduce, reduce, scan, broadcast: moved up to 4 ranks, then staged",
        "route of reduce_scatter, all_gather, all_to_all, point to point: moved",
    ]
