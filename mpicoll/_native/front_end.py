"""Numba as a front end alone: it turns each function of a kernel into LLVM's IR, and stops there.

Left to itself, it would optimise every helper and make machine code of it, and do both again for
each caller. That took half the time of a first start. `compiler` does them once for a kernel.
"""

from __future__ import annotations

from typing import Any

from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase
from numba.core.compiler_machinery import PassManager

#: Of Numba's passes, kernels need none of those for arrays, closures, `with` blocks and inlining.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


#: Numba compiles subroutines such as the complex product once, with the options of their first
#: caller. If that was a program's `fastmath` function, ranks would round a product differently.
_subroutines: dict[Any, Any] = {}


class _NoEnvironments:
    def set_env(self, name: str, environment: Any) -> None:
        """A kernel never uses the Python objects that an environment would hold."""


class _LibraryOfIr(JITCodeLibrary):  # type: ignore[misc]
    @property
    def codegen(self) -> Any:
        return _NoEnvironments() if self._finalized else self._codegen

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _FrontEnd(CompilerBase):  # type: ignore[misc]
    def __init__(self, typing_context: Any, target: Any, library: Any, *others: Any) -> None:
        super().__init__(typing_context, target, _LibraryOfIr(target.codegen(), "kernel"), *others)
        self.state.targetctx.cached_internal_func = _subroutines

    def define_pipelines(self) -> list[Any]:
        pipeline = PassManager("kernel")
        for step in _PASSES:
            pipeline.add_pass(step, step.name())
        pipeline.finalize()
        return [pipeline]


#: For Numba's decorators. What is compiled with them cannot be called from Python.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "pipeline_class": _FrontEnd}
