import pytest

from mpicoll._transports import cuda_support, device_routes
from mpicoll._transports.cuda_support import Library
from mpicoll._transports.device_routes import Policy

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
        ("MPICH", "auto", "all_reduce", 64, True, "moved"),
        ("MPICH", "auto", "broadcast", 64, True, "direct"),
        ("MPICH", "direct", "all_reduce", 64, True, "direct"),
        ("MPICH", "direct", "all_reduce", 64, False, "moved"),
        ("Open MPI", "auto", "all_reduce", 64, True, "moved"),
        ("Open MPI", "auto", "broadcast", 64, True, "moved"),
        ("Open MPI", "auto", "reduce_scatter", 64, True, "moved"),
        ("Open MPI", "moved", "all_reduce", 64, True, "moved"),
        ("Open MPI", "direct", "all_gather", 2, True, "direct"),
        ("other", "auto", "all_to_all", 2, True, "moved"),
        ("other", "direct", "all_reduce", 2, True, "direct"),
    ],
)
def test_the_table(family, choice, operation, size, has_built_in_op, expected):
    assert Policy(family, choice).route(operation, size, has_built_in_op) == expected


def test_without_progress_threads_only_a_few_ranks_reduce_by_messages():
    alone = Policy("Open MPI", "auto", has_threads=False)
    assert [alone.route("all_reduce", size) for size in (4, 5)] == ["moved", "staged"]
    assert alone.route("reduce_scatter", 64) == "moved"
    assert alone._replace(family="MPICH").route("all_reduce", 5) == "direct"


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
        "route of device arrays: moved",
        "most calls under 64 KiB are staged, which is quicker",
    ]
    assert device_routes.report(has_thread=False)[1:3] == [
        "route of all_reduce, reduce, scan, broadcast: moved up to 4 ranks, then staged",
        "route of reduce_scatter, all_gather, all_to_all, point to point: moved",
    ]


@pytest.mark.parametrize(
    ("version", "is_on", "layer", "has_cuda_modules", "ucx_tls", "expected", "why_not"),
    [
        (4, False, "ob1", False, "", False, "OMPI_MCA_opal_cuda_support"),
        (4, True, "ob1", True, "", True, ""),
        (4, True, "ob1", False, "", None, "smcuda"),
        (5, False, "ob1", False, "self,posix", True, ""),
        (5, True, "cm", True, "", None, "pml cm"),
        (5, True, "ucx", False, "", False, "UCX without CUDA"),
        (5, True, "ucx", True, "", True, ""),
        (5, True, "ucx", True, "rc,sm,cuda_copy", True, ""),
        (5, True, "ucx", True, "^tcp", True, ""),
        (5, True, "ucx", True, "^cuda", False, "UCX_TLS"),
        (5, True, "ucx", True, "self,posix,cuda_ipc", False, "UCX_TLS"),
    ],
)
def test_open_mpi_is_cuda_aware_only_if_its_transport_is(
    monkeypatch, version, is_on, layer, has_cuda_modules, ucx_tls, expected, why_not
):
    monkeypatch.setattr(cuda_support, "_is_turned_on", lambda: is_on)
    monkeypatch.setattr(cuda_support, "_messaging_layer", lambda: layer)
    monkeypatch.setattr(cuda_support, "_is_loaded", lambda _: has_cuda_modules)
    monkeypatch.setenv("UCX_TLS", ucx_tls)
    found = cuda_support._open_mpi(version)
    assert found.is_cuda_aware is expected
    assert why_not in found.why_not
