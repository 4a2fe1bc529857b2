"""What the methods of one generated class can refer to."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolayer.backends.codegen.syntax import literal
from isolayer.spec import Layer
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Constant, Program
from isolayer.spec.passes.accumulators import stored_dtype
from isolayer.spec.structure import first_paths, structure_of


class LayerScope:
    def __init__(
        self,
        layer: Layer,
        program: Program,
        assigned: set[tuple[Layer, str]],
        class_of: Callable[[Layer], str],
    ) -> None:
        self.layer, self.program, self.class_of = layer, program, class_of
        self.assigned = assigned  # the buffers that some method in the program assigns
        self.has_overloads = any(each.is_overload for each in program.methods[layer].values())
        self._paths = first_paths(layer)
        self.constants: dict[str, tuple[NDArray[Any], str]] = {}
        self._names: dict[Any, str] = {}
        for node in program.nodes(layer):
            if isinstance(node, Constant) and _identity(node) not in self._names:
                name = self._names[_identity(node)] = f"_constant_{len(self._names)}"
                dtype = node.outputs[0].type.dtype
                self.constants[name] = (
                    np.asarray(node.array, dtypes.as_numpy_dtype(dtype), "C"),
                    dtype,
                )

    def constant_name(self, node: Constant) -> str:
        return self._names[_identity(node)]

    def access(self, descendant: Layer) -> str:
        """The expression for a layer, such as `self.layers[0]`."""
        code, holder = "self", self.layer
        for key in filter(None, self._paths[descendant].split(".")):
            if isinstance(holder, Layer):
                code, holder = f"{code}.{key}", structure_of(holder).holders[key]
            else:
                index = key if isinstance(holder, dict) else int(key)
                code, holder = f"{code}[{literal(index)}]", holder[index]
        return code

    @functools.cached_property
    def model_float(self) -> str | None:
        """The dtype of an array in the model's float, however the framework has cast the model."""
        for layer, path in self._paths.items():
            for name in structure_of(layer).arrays:
                if stored_dtype(self.program, layer, name) != dtypes.FLOAT:
                    continue
                if path:
                    return f"iso.dtype_of(self, {literal(path)}, {literal(name)})"
                return f"self.{name}.dtype"
        floats = (name for name, (_, dtype) in self.constants.items() if dtype == dtypes.FLOAT)
        return next((f"self.{name}.dtype" for name in floats), None)


def _identity(node: Constant) -> Any:
    return (
        node.array.shape,
        node.array.dtype,
        str(node.outputs[0].type.dtype),
        node.array.tobytes(),
        node.outputs[0].type.dtype,
    )
