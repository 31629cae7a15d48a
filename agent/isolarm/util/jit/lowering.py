"""Emits less LLVM IR than numba does for the operations that make up most of a kernel.

Compile time is proportional to the amount of IR. What is omitted here, LLVM would remove.
"""

import operator
from typing import Any

from numba import types
from numba.core import cgutils, ir
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering
from numba.np.arrayobj import load_item, store_item

_SCALAR_TYPES = (types.Number, types.Boolean)


class _KernelLowering(Lower):  # type: ignore[misc]
    def lower_inst(self, statement: Any) -> None:
        is_delete = isinstance(statement, ir.Del)
        if is_delete and isinstance(self.typeof(statement.value), _SCALAR_TYPES):
            return  # there is no reference count to decrement
        super().lower_inst(statement)

    def lower_binop(self, result_type: Any, expression: Any, function: Any) -> Any:
        """Skip the search for an implementation with constant operands, which only `**` has."""
        signature = self.fndesc.calltypes[expression]
        is_scalar = all(isinstance(item, _SCALAR_TYPES) for item in signature.args)
        if not is_scalar or function in (operator.pow, operator.ipow):
            return super().lower_binop(result_type, expression, function)
        typing_context = self.context.typing_context
        function_type = typing_context.resolve_value_type(function)
        resolved = function_type.get_call_type(typing_context, signature.args, {})
        operands = map(self._load_as, (expression.lhs, expression.rhs), signature.args)
        result = self.context.get_function(function_type, resolved)(self.builder, tuple(operands))
        return self.context.cast(self.builder, result, signature.return_type, result_type)

    def lower_getitem(
        self, result_type: Any, expression: Any, array: Any, index: Any, signature: Any
    ) -> Any:
        if (pointer := self._get_element_pointer(array, index, signature)) is None:
            return super().lower_getitem(result_type, expression, array, index, signature)
        element = load_item(self.context, self.builder, signature.args[0], pointer)
        return self.context.cast(self.builder, element, signature.return_type, result_type)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> None:
        if (pointer := self._get_element_pointer(array, index, signature)) is None:
            super().lower_setitem(array, index, value, signature)
            return
        array_type, _, value_type = signature.args
        element = self._load_as(value, value_type)
        element = self.context.cast(self.builder, element, value_type, array_type.dtype)
        store_item(self.context, self.builder, array_type, element, pointer)

    def _load_as(self, variable: Any, target_type: Any) -> Any:
        value = self.loadvar(variable.name)
        return self.context.cast(self.builder, value, self.typeof(variable.name), target_type)

    def _get_element_pointer(self, array: Any, index: Any, signature: Any) -> Any:
        """Return the address of `array[index]` if that is one number of a contiguous array."""
        array_type, index_type = signature.args[:2]
        is_tuple = isinstance(index_type, types.BaseTuple)
        index_types = list(index_type) if is_tuple else [index_type]
        if self.context.enable_boundscheck or not (
            isinstance(array_type, types.Array)
            and array_type.layout == "C"
            and isinstance(array_type.dtype, _SCALAR_TYPES)
            and len(index_types) == array_type.ndim > 0
            and all(item in (types.intp, types.uintp) for item in index_types)
        ):
            return None
        builder, model = self.builder, self.context.data_model_manager[array_type]
        structure, packed = self._load_as(array, array_type), self._load_as(index, index_type)
        positions = cgutils.unpack_tuple(builder, packed) if is_tuple else [packed]
        offset = None
        for axis, (position, position_type) in enumerate(zip(positions, index_types, strict=True)):
            size = builder.extract_value(structure, [model.get_field_position("shape"), axis])
            if position_type.signed:
                is_negative = builder.icmp_signed("<", position, position.type(0))
                position = builder.select(is_negative, builder.add(position, size), position)
            offset = builder.add(builder.mul(offset, size), position) if axis else position
        return builder.gep(model.get(builder, structure, "data"), [offset])


class KernelLoweringPass(NativeLowering):  # type: ignore[misc]
    _name = "isolarm_kernel_lowering"
    lowering_class = _KernelLowering


register_pass(mutates_CFG=True, analysis_only=False)(KernelLoweringPass)
