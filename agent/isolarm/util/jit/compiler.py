"""A numba compiler pipeline without the work that does not make kernels faster."""

import contextlib
import gc
import operator
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import numba
from numba import types
from numba.core import postproc, transforms, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.targetconfig import ConfigStack
from numba.core.types.functions import BaseFunction

from isolarm.util.jit.lowering import KernelLoweringPass

_UNUSED_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.InlineInlinables,
    untyped_passes.FindLiterallyCalls,
    untyped_passes.LiteralUnroll,
    untyped_passes.LiteralPropagationSubPipelinePass,
    typed_passes.NopythonRewrites,
)
"""They serve closures, comprehensions, `with`, literal arguments and fused array expressions."""

_OPERATORS = frozenset(getattr(operator, name) for name in operator.__all__)
_PLAIN_TYPES = (types.Number, types.Boolean, types.Array, types.BaseTuple)
_run_post_processor = postproc.PostProcessor.run
_resolved_calls: dict[tuple[Any, ...], tuple[Any, Any, Any]] = {}


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """Runs module passes once, on a kernel with its callees, and emits no code for a callee."""

    _is_entry = False
    _counts_references = False

    def add_llvm_module(self, module: Any) -> None:
        names = [function.name for function in module.functions]
        self._is_entry |= any(name.startswith("_ZN7cpython") for name in names)
        # numba's extra passes let it remove reference counting from loops.
        self._counts_references |= "NRT_decref" in names
        super().add_llvm_module(module)

    def _optimize_functions(self, module: Any) -> None:
        """Skip the wrapper that Python calls. Kernels are up to 20% slower without this step."""
        module.data_layout = self._codegen._data_layout
        if self._counts_references or not self._is_entry:
            super()._optimize_functions(module)

    def _optimize_final_module(self) -> None:
        if self._counts_references:
            super()._optimize_final_module()
        elif self._is_entry:
            passes = self._codegen._module_pass_manager()
            # With LLVM's legacy pass manager, which numba 0.61 uses, there is no pass builder.
            manager, *builder = passes if isinstance(passes, tuple) else (passes,)
            manager.run(self._final_module, *builder)

    def _finalize_final_module(self) -> None:
        if not self._is_entry:
            self._finalized = True
            self._get_module_for_linking()  # keeps a copy of the definitions
            for function in self.get_defined_functions():
                function.linkage = "available_externally"
        super()._finalize_final_module()


def _get_call_type(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
    """Memoize calls, which numba resolves on each iteration of type inference, and in lowering."""
    if keywords or not all(isinstance(item, _PLAIN_TYPES) for item in arguments):
        return BaseFunction.get_call_type(function, context, arguments, keywords)
    # The implementation of anything but an operator may depend on the caller's compiler flags.
    flags = None if function.typing_key in _OPERATORS else ConfigStack().top()
    key = function, id(flags), *arguments
    if key not in _resolved_calls:
        signature = BaseFunction.get_call_type(function, context, arguments, keywords)
        _resolved_calls[key] = signature, function.get_impl_key(signature), flags
    signature, implementation, _ = _resolved_calls[key]
    function._impl_keys[signature.args] = implementation
    return signature


def _post_process(processor: Any, emit_dels: bool = False, extend_lifetimes: bool = False) -> None:
    """Skip liveness analysis, unless generators or reference counts need it."""
    function = processor.func_ir
    if function.is_generator or (emit_dels and ConfigStack().top().nrt):
        _run_post_processor(processor, emit_dels, extend_lifetimes)
    else:
        function.blocks = transforms.canonicalize_cfg(function.blocks)
        function.variable_lifetime = postproc.VariableLifetime(function.blocks)


@contextlib.contextmanager
def _tune_numba(codegen: Any) -> Iterator[None]:
    """Apply the overrides. The caller holds numba's lock, so no other function sees them."""
    with contextlib.ExitStack() as stack:
        if codegen._library_class is not _Library:  # else a caller's compilation is in progress
            codegen._library_class = _Library
            stack.callback(delattr, codegen, "_library_class")
            types.Function.get_call_type = _get_call_type
            stack.callback(delattr, types.Function, "get_call_type")
            postproc.PostProcessor.run = _post_process
            stack.callback(setattr, postproc.PostProcessor, "run", _run_post_processor)
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


class KernelCompiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        has_closures = any(isinstance(x, CodeType) for x in self.state.func_id.code.co_consts)
        pipeline.passes = [
            (KernelLoweringPass if stage is typed_passes.NativeLowering else stage, description)
            for stage, description in pipeline.passes
            if has_closures or stage not in _UNUSED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        with _tune_numba(self.state.targetctx.codegen()):
            return super().compile_extra(function)


def create_callee(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Return a numba dispatcher for `function` that only other kernels can call."""
    callee = numba.njit(pipeline_class=KernelCompiler, no_cpython_wrapper=True, **options)(function)
    get_call_template = callee.get_call_template
    # Drop literal types, or numba compiles a specialisation for each constant argument.
    callee.get_call_template = lambda arguments, keywords: get_call_template(
        tuple(map(types.unliteral, arguments)), keywords
    )
    return callee
