"""Compile every kernel to PTX for sm_80 and sm_90. Needs numba-cuda, but no GPU or driver.

Usage: python -m gpu.check_ptx
"""

from __future__ import annotations

import re
import sys
import types
from unittest import mock

from numba import cuda

from gpu.kernel_cases import all_cases
from mpicoll.cuda._kernels import Kernel

_ARCHITECTURES = ((8, 0), (9, 0))
# Each would make a GPU's results differ from the host's.
_INEXACT = re.compile(r"\S+\.(?:ftz|approx|full)\b\S*")


def compile_for(kernel: Kernel, cc: tuple[int, int]) -> str:
    # For the device functions that a kernel calls, Numba asks the GPU and ignores `cc`.
    device = types.SimpleNamespace(compute_capability=cc)
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device):
        ptx, _ = cuda.compile_ptx(kernel.function, kernel.signature, cc=cc)
    return ptx


def main() -> int:
    kernels = {case.kernel: case.name for case in all_cases()}
    failures = 0
    for kernel, name in kernels.items():
        for major, minor in _ARCHITECTURES:
            ptx = compile_for(kernel, (major, minor))
            if f".target sm_{major}{minor}" not in ptx or ".entry" not in ptx:
                print(f"{name}: no kernel for sm_{major}{minor} came out")
                failures += 1
            if inexact := _INEXACT.search(ptx):
                print(f"{name}: it uses {inexact[0]} on sm_{major}{minor}")
                failures += 1
    print(f"{len(kernels)} kernels compiled for sm_80 and sm_90, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
