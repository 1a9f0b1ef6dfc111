"""Whether the MPI library, on the transport that this job uses, can take device buffers.

`MPIX_Query_cuda_support` alone does not tell. Open MPI answers yes in set-ups where its first
message of device memory crashes, so its own state is read as well.
"""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

from mpicoll import _environment, _mpi
from mpicoll._mpi import MPI

FAMILIES = ("MPICH", "Open MPI", "other")
#: The names in UCX_TLS that stand for the transport which copies device memory.
_UCX_NAMES = {"cuda", "cuda_copy"}
#: Open MPI 4 sets up its copies of device memory only if it has one of these transports.
_CUDA_BTLS = ("mca_btl_smcuda", "mca_btl_tcp", "mca_btl_openib")


class Library(NamedTuple):
    family: str
    is_cuda_aware: bool | None  # None if that is in doubt
    why_not: str = ""


class _Component(ctypes.Structure):
    """The start of Open MPI's `mca_base_component_t`, as it has been since release 1.10."""

    _fields_ = (
        ("mca_version", ctypes.c_int * 3),
        ("project", ctypes.c_char * 16),
        ("project_version", ctypes.c_int * 3),
        ("framework", ctypes.c_char * 32),
        ("framework_version", ctypes.c_int * 3),
        ("name", ctypes.c_char * 64),
    )


@functools.cache
def library() -> Library:
    """Starts MPI."""
    if "CRAY" in MPI.Get_library_version().upper():  # it gives its vendor as MPICH
        if _environment.text("MPICH_GPU_SUPPORT_ENABLED") == "1":
            return Library("other", True)
        return Library("other", False, "MPICH_GPU_SUPPORT_ENABLED=1 is not set")
    vendor, version = MPI.get_vendor()
    family = vendor if vendor in FAMILIES else "other"
    if (query := getattr(_mpi.library(), "MPIX_Query_cuda_support", None)) is None:
        return Library(family, None, "the library does not say")
    if query() != 1:
        return Library(family, False, "the library has no CUDA support, or has not turned it on")
    return _open_mpi(version[0]) if family == "Open MPI" else Library(family, True)


def _open_mpi(major_version: int) -> Library:
    # Before release 5, the query says only how the library was built.
    if major_version < 5 and not _is_turned_on():
        return Library("Open MPI", False, "OMPI_MCA_opal_cuda_support=true is not set")
    layer = _messaging_layer()
    if layer == "ob1" and major_version < 5 and not any(map(_is_loaded, _CUDA_BTLS)):
        return Library("Open MPI", None, "none of the btls smcuda, tcp and openib is loaded")
    if layer == "ob1":
        return Library("Open MPI", True)
    if layer != "ucx":
        doubt = f"its messaging layer (pml {layer}) does not say whether it takes device memory"
        return Library("Open MPI", None, doubt)
    if not _is_loaded("libuct_cuda"):
        return Library("Open MPI", False, "its messages go through a UCX without CUDA")
    if not _ucx_may_copy_device_memory(transports := _environment.text("UCX_TLS")):
        return Library("Open MPI", False, f"UCX_TLS={transports} leaves out cuda_copy")
    return Library("Open MPI", True)


def _is_turned_on() -> bool:
    return ctypes.c_bool.in_dll(_mpi.library(), "opal_cuda_support").value


def _messaging_layer() -> str:
    try:
        chosen = _Component.in_dll(_mpi.library(), "mca_pml_base_selected_component")
    except ValueError:  # a build that hides its symbols
        return "unknown"
    return str(chosen.name.decode()) if chosen.framework == b"pml" else "unknown"


def _is_loaded(name: str) -> bool:
    return f"/{name}.so".encode() in Path("/proc/self/maps").read_bytes()


def _ucx_may_copy_device_memory(transports: str) -> bool:
    """`transports` lists those that UCX may use, or after a `^` those that it may not."""
    names = set(transports.removeprefix("^").split(","))
    if transports.startswith("^"):
        return not names & _UCX_NAMES
    return not transports or bool(names & {"all", *_UCX_NAMES})
