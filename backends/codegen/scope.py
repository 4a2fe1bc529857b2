"""What generated code can refer to: in its file, and in the class of one layer."""

import builtins
import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolayer.backends.codegen.dialect import Dialect
from isolayer.backends.codegen.kernel_names import carried, place_from
from isolayer.backends.codegen.loops import free_name
from isolayer.backends.codegen.syntax import is_name, literal
from isolayer.backends.runtime.kernel_places import Carried
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Constant, Program
from isolayer.spec.kernel import Kernel
from isolayer.spec.layer import Layer
from isolayer.spec.passes.accumulators import stored_dtype
from isolayer.spec.structure import first_attributes, structure_of
from isolayer.spec.tracing.kernel_forms import KernelForm

_USED_BY_CLASSES = ("arrays", "setup", "seed", "dtype", "kernels", "random", *dir(builtins))


class FileScope:
    """The global names of the module."""

    def __init__(self, dialect: Dialect, has_kernels: bool, folder: Path | None = None) -> None:
        self.dialect, self.has_kernels, self._folder = dialect, has_kernels, folder
        self.carried: dict[Kernel, Carried] = {}
        self.imports = {
            "math": "import math",
            **dialect.imports,
            "iso": f"from isolayer.backends.{dialect.backend} import runtime as iso",
            "init": "from isolayer.spec import init",
        }
        built_in = ("bool", "dict", "float", "int", "len", "object", "super", "tuple")
        self.taken_names = {*self.imports, *built_in, "self", "training"}
        self.plain_functions: dict[KernelForm, str] = {}
        self.named_tuples: dict[tuple[str, ...], str] = {}  # by their own names and their fields'

    def named_tuple(self, cls: Any, avoided: Collection[str] = ()) -> str:
        """The name of the class that stands for this one."""
        key = cls.__name__, *cls._fields
        if key not in self.named_tuples:
            wish = cls.__name__ if is_name(cls.__name__) else "Result"
            taken = {*self.taken_names, *avoided, "arrays", "setup"}
            self.named_tuples[key] = free_name(wish, taken)
            self.taken_names.add(self.named_tuples[key])
        return self.named_tuples[key]

    def plain_function(self, form: KernelForm, avoided: Collection[str] = ()) -> str:
        """The name of the function that holds an op's plain form and reaches its kernels."""
        if form not in self.plain_functions:
            words = [form.name]
            for key, value in form.attributes:
                if value is True or (isinstance(value, str) and is_name(f"_{value}")):
                    words.append(key if value is True else f"{key}_{value}")
            wish = "_".join(words) if is_name(form.name) else "kernel"
            name = free_name(wish, {*self.taken_names, *avoided, *_USED_BY_CLASSES})
            self.plain_functions[form] = name
            self.taken_names.add(name)
        return self.plain_functions[form]

    def place_of(self, kernel: Kernel | str) -> tuple[str, str | None]:
        """As "module:name", and the way from this file to that module's."""
        if isinstance(kernel, str):
            return kernel, None
        if self._folder:
            return place_from(self._folder, kernel)
        return self.carried.setdefault(kernel, carried(kernel)).place, None


class LayerScope:
    """The fields, constants and descendants that one layer's methods can reach."""

    def __init__(
        self,
        layer: Layer,
        program: Program,
        assigned: set[tuple[Layer, str]],
        class_of: Callable[[Layer], str],
    ) -> None:
        self.layer, self.program, self._class_of = layer, program, class_of
        self.assigned = assigned  # the buffers that some method in the program assigns
        self.has_overloads = any(each.is_overload for each in program.methods[layer].values())
        self._paths = first_attributes(layer)
        # A method that was traced on a twin names the twin's descendants.
        self._own: dict[Layer, Layer] = {}
        for twin in {method.layer for method in program.methods[layer].values()} - {layer}:
            self._own.update(zip(first_attributes(twin or layer), self._paths, strict=True))
        self.lengths = {
            f"self.{name}": len(holder)
            for name, holder in structure_of(layer).holders.items()
            if isinstance(holder, list | tuple)
        }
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

    def class_of(self, descendant: Layer) -> str:
        """What stands for its class, until the classes have names."""
        return self._class_of(self._own.get(descendant, descendant))

    def access(self, descendant: Layer) -> str:
        """The expression for a layer, such as `self.layers[0]`."""
        code, holder = "self", self.layer
        for key in filter(None, self._paths[self._own.get(descendant, descendant)].split(".")):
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
