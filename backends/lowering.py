"""`lower` and `native`: from a spec to a model, with no file on disk."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from isolayer.backends.codegen.files import print_file
from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.recipes import from_recipe, load_class, recipe_of, set_recipe
from isolayer.backends.runtime.setup import Supplies, compute_name, supplying
from isolayer.backends.wrappers import class_around
from isolayer.spec import GradientWarning, Layer, SpecError
from isolayer.spec.ir.graph import Program
from isolayer.spec.passes.lost_gradients import warnings_of
from isolayer.spec.structure import structure_of
from isolayer.spec.tracing.tracer import trace


def lower(
    spec: Layer,
    backend: str,
    *,
    seed: int = 0,
    dtype: Any = "float32",
    compute: Any = None,
    kernels: str = "auto",
    random: str = "native",
) -> Any:
    """Makes a model of one framework from a spec, as calling an `nn.Module`'s class would.

    `backend` is "torch", "jax", "tensorflow", "nnx", "keras" or "numpy" (the float64 reference).
    One `seed` gives the same initial values on all of them. `kernels` is "auto", "off", "require"
    or "interpret". With `random="portable"`, every backend also draws the same random numbers.
    With `compute="bfloat16"` or "float16", products, convolutions and attention run in that dtype.
    Fields, gradients, results and every other op keep `dtype`.

    >>> model = lower(layers.Dense(3, 2, weight=init.ones), "numpy")
    >>> model([1, 2, 3]).tolist()
    [6.0, 6.0]
    """
    return model_maker(_traced(spec, backend, compute), backend)(
        seed=seed, dtype=dtype, kernels=kernels, random=random
    )


def _traced(spec: Layer, backend: str, compute: object = None) -> Program:
    find_backend(backend).require_installed()
    program = trace(spec, twins_once=True, compute=compute_name(compute))
    for message in warnings_of(program):
        warnings.warn(message, GradientWarning, stacklevel=3)
    return program


def model_maker(program: Program, backend: str) -> Callable[..., Any]:
    """Prints once, for any number of models."""
    cls, supplies = _model_class(program, backend)

    def make(**options: Any) -> Any:
        with supplying(supplies):
            return cls(**options)

    return make


_KEYWORDS = [p for p in inspect.signature(lower).parameters.values() if p.kind is p.KEYWORD_ONLY]


def _model_class(program: Program, name: str) -> tuple[Any, Supplies]:
    backend = find_backend(name)
    if backend.is_wrapper:
        inner, supplies = _model_class(program, backend.runtime.Module.below())
        return class_around(name, inner, None), supplies
    if not backend.is_generated:
        cls, arrays = backend.runtime.model_class(program)
    else:
        file = print_file({type(program.root).__name__: program}, backend.dialect)
        [(class_name, arrays)] = file.arrays.items()
        cls = load_class(file.source, class_name, *file.kernels)
    origins = {path: structure_of(layer).origin for layer, path in program.paths.items()}
    return cls, Supplies(arrays, origins, program.root)


def native(spec_class: type[Layer], backend: str) -> Any:
    """A framework's class whose constructor is the spec's, plus the keywords of `lower`.

    >>> Dense = native(layers.Dense, "numpy")
    >>> Dense(3, 2, seed=1).weight.shape
    (3, 2)
    """
    if not (isinstance(spec_class, type) and issubclass(spec_class, Layer)):
        raise SpecError(
            f"native takes a subclass of Layer, not {spec_class!r}. For an instance, use lower."
        )
    return _native(spec_class, find_backend(backend).name)


@functools.cache
def _native(spec_class: type[Layer], backend: str) -> type:
    fields = inspect.signature(spec_class).parameters
    # A spec with a field of this name was native before there was such a keyword.
    keywords = [p for p in _KEYWORDS if not (p.name == "compute" and p.name in fields)]
    for option in keywords:
        if option.name in fields:
            raise SpecError(
                f"{spec_class.__name__}: the field {option.name!r} clashes with native's own "
                f"keyword. Rename the field, or use lower(spec, {backend!r})."
            )

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        options = {option.name: kwargs.pop(option.name, option.default) for option in keywords}
        program = _traced(spec_class(*args, **kwargs), backend, options.pop("compute", None))
        generated, supplies = _model_class(program, backend)
        # Static fields are part of the code, so the methods are known only now.
        object.__setattr__(self, "__class__", _specialized(type(self), generated))  # type: ignore[arg-type]
        with supplying(supplies):
            generated.__init__(self, **options)

    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    __init__.__signature__ = inspect.Signature([this, *fields.values(), *keywords])  # type: ignore[attr-defined]
    members = {"__init__": __init__, "__doc__": spec_class.__doc__, "__module__": __name__}
    cls = type(spec_class.__name__, (find_backend(backend).runtime.Module,), members)
    set_recipe(cls, _native, spec_class, backend)
    return cls


@functools.cache
def _specialized(public: type, generated: type) -> type:
    if "_public" in vars(public):  # type(model)(...) starts again from the class that users see
        return _specialized(vars(public)["_public"], generated)
    members = {"_public": public, "__module__": public.__module__}
    cls = type(public.__name__, (public, generated), members)
    set_recipe(cls, _specialized_from_recipes, recipe_of(public), recipe_of(generated))
    return cls


def _specialized_from_recipes(public: Any, generated: Any) -> type:
    return _specialized(from_recipe(public), from_recipe(generated))
