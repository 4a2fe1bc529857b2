"""Traces every method of a tree of layers, once for each mode and set of optional arguments."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Set
from typing import Any

from isolayer.spec import ops
from isolayer.spec.errors import SpecError, UnmetError, warn_at
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import is_group, mismatch
from isolayer.spec.ir.graph import Call, Graph, Program, TracedMethod, Variant
from isolayer.spec.ir.patterns import Pattern, could_fit
from isolayer.spec.ir.shapes import Arguments, Dims, TensorType, same_shape
from isolayer.spec.ir.sizes import Axes, Size
from isolayer.spec.layer import Layer
from isolayer.spec.methods import Method, Parameter
from isolayer.spec.ops.record import as_tensor
from isolayer.spec.passes.accumulators import summing_methods, widen_accumulators
from isolayer.spec.passes.masks import fuse_masks
from isolayer.spec.passes.requirements import broken_limit
from isolayer.spec.passes.segments import fuse_segments
from isolayer.spec.passes.top_k import fuse_top_k
from isolayer.spec.structure import (
    first_paths,
    label,
    methods_of,
    refuse_shared_defaults,
    statics_of,
)
from isolayer.spec.tensor import Tensor
from isolayer.spec.tracing.method_table import MethodTable, Signature
from isolayer.spec.tracing.recorder import Recorder, fused_again
from isolayer.spec.tracing.retraces import fingerprint, verified
from isolayer.spec.tracing.run import blamed
from isolayer.spec.tracing.twins import find_twins
from isolayer.spec.writes import WriteLog


def trace(root: Layer, for_kernels: bool = True, twins_once: bool = False) -> Program:
    """With `twins_once`, equal layers get the same graphs, whose nodes name only the first."""
    if isinstance(root, type) and issubclass(root, Layer):
        raise SpecError(
            f"{root.__name__} is a class. Make a layer from it, as in {root.__name__}(...), "
            "or get a framework's class with isolayer.backends.native."
        )
    if not isinstance(root, Layer):
        raise SpecError(f"{root!r} is not a spec. Give an instance of a subclass of Layer.")
    refuse_shared_defaults(root)
    tracer = _with_every_method(_Tracer(root, twins_once))
    # A layer that has kept something, as a `cached_property` does, differs from its twins now.
    has_changed = twins_once and find_twins(tracer.program.paths) != tracer.program.twins
    if has_changed or tracer.table.has_shared_an_assigned_layer():
        twins_once, tracer = False, _with_every_method(_Tracer(root, False))
    while summing := summing_methods(tracer.program) - tracer.inlined:
        tracer = _with_every_method(_Tracer(root, twins_once, tracer.inlined | summing))
    if not tracer.program.methods[root]:
        raise SpecError(f"{type(root).__name__} has no method to run. Give it `forward`.")
    if "forward" in tracer.program.methods[root] and type(root).__call__ is not Layer.__call__:
        tracer.refuse_work_in_call(root)
    widen_accumulators(tracer.program, fused_again)
    if for_kernels:
        fuse_top_k(tracer.program)
        fuse_masks(tracer.program)
        fuse_segments(tracer.program, fused_again)
    return tracer.program


def _with_every_method(tracer: _Tracer) -> _Tracer:
    for layer in tracer.program.paths:
        for method in methods_of(layer).values():
            # Further down, a method without @shaped exists only if some caller gives it shapes.
            if layer is tracer.program.root or method.shapes is not None:
                tracer.method(layer, method)
    return tracer


class _LearnedShapes(BaseException):
    """Restarts a `forward` without @shaped, now that a child has said what it takes."""

    def __init__(self, patterns: dict[str, Pattern]) -> None:
        self._patterns = patterns

    def applied_to(self, parameters: tuple[Parameter, ...]) -> tuple[Parameter, ...]:
        return tuple(
            dataclasses.replace(p, pattern=self._patterns.get(p.name, p.pattern))
            for p in parameters
        )


class _Tracer:
    def __init__(
        self, root: Layer, twins_once: bool, inlined: Set[tuple[Layer, str]] = frozenset()
    ) -> None:
        paths, self.inlined = first_paths(root), inlined
        self.program = Program(root, paths, {layer: {} for layer in paths})
        self.program.twins = find_twins(paths) if twins_once else {}
        self.table = MethodTable(self.program)
        self._open: set[tuple[Layer, str]] = set()

    def method(self, layer: Layer, method: Method, from_caller: Signature = None) -> TracedMethod:
        def trace_as(name: str) -> TracedMethod:
            return self._new_method(layer, method, name, from_caller)

        return self.table.find(layer, method.name, from_caller, trace_as)

    def _new_method(
        self, layer: Layer, method: Method, name: str, from_caller: Signature
    ) -> TracedMethod:
        key = layer, name
        if key in self._open:
            raise SpecError(f"{method.name} calls itself. Write a loop with static bounds.")
        self._open.add(key)
        earlier = self.table.mark()
        with blamed(layer, self.program.paths[layer], method.name):
            parameters = from_caller or method.parameters(statics_of(layer))
            while True:
                try:
                    result = self._traced(layer, method, parameters)
                    break
                except _LearnedShapes as learned:
                    parameters = learned.applied_to(parameters)
                    self.table.forget_after(earlier)
        self._open.remove(key)
        return dataclasses.replace(result, name=name, is_overload=name != method.name, layer=layer)

    def for_call(
        self, layer: Layer, method: Method, arguments: dict[str, Any]
    ) -> TracedMethod | None:
        """A method without @shaped, for these arguments. None if it has to be inlined."""
        parameters = _parameters_for(method, arguments)
        if parameters is None:
            return None
        is_first = self.table.name_for(layer, method.name, parameters) == method.name
        if is_first and len(parameters) == len(arguments):
            return self.method(layer, method, parameters)
        if any(layer is running for running, _ in self._open):
            return None
        earlier, running = self.table.mark(), set(self._open)
        try:
            return self.method(layer, method, parameters)
        except SpecError:  # it may work inlined, as it does if it returns a list
            self.table.forget_after(earlier)
            self._open = running
            return None

    def refuse_work_in_call(self, root: Layer) -> None:
        """A parent's trace includes a child's `__call__`, but a model's own is its `forward`."""
        method, traced = methods_of(root)["forward"], self.program.methods[root]["forward"]

        def graph_of(function: Any, variant: Variant) -> list[Any]:
            def invoke(arguments: dict[str, Any]) -> Any:
                bound = inspect.BoundArguments(method.signature, arguments)
                return function(*bound.args, **bound.kwargs)

            recorder = _MethodRecorder(self, root, method, traced.parameters, variant.training)
            return fingerprint(recorder.record(function, invoke, traced.parameters, variant.absent))

        with blamed(root, "", "__call__"):
            forward = functools.partial(method, root)
            if any(graph_of(root, each) != graph_of(forward, each) for each in traced.graphs):
                raise SpecError(
                    "it computes something else than `forward`, which is all that a call of the "
                    "model runs. Move that work into `forward`."
                )

    def _traced(
        self, layer: Layer, method: Method, parameters: tuple[Parameter, ...]
    ) -> TracedMethod:
        writes = WriteLog()

        def record_once(variant: Variant, padded: Axes | None = None) -> _MethodRecorder:
            recorder = _MethodRecorder(self, layer, method, parameters, variant.training)
            recorder.padded, recorder.writes = padded, WriteLog() if padded else writes
            recorder.record(
                method.function,
                lambda arguments: method.invoke(layer, arguments),
                parameters,
                variant.absent,
            )
            return recorder

        def record(variant: Variant) -> Graph:
            return verified(functools.partial(record_once, variant), subject, method.function)

        subject = f"{label(layer, self.program.paths[layer])}, in {method.name}"
        graphs, unmet = {}, {}
        optional = [parameter.name for parameter in parameters if parameter.optional]
        for omitted in itertools.product((False, True), repeat=len(optional)):
            absent = frozenset(itertools.compress(optional, omitted))
            evaluating, training = Variant(False, absent), Variant(True, absent)
            try:
                graph = graphs[evaluating] = record(evaluating)
            except UnmetError as error:
                unmet[absent] = error
                continue
            graphs[training] = record(training) if graph.reads_training else graph
        if not graphs:
            messages = dict.fromkeys(map(str, unmet.values()))
            raise UnmetError(" With other arguments: ".join(messages)).with_traceback(
                next(iter(unmet.values())).__traceback__
            )
        for line, problem in writes.mistakes():
            warn_at(line, subject, problem)
        refusals = {absent: str(error) for absent, error in unmet.items()}
        return TracedMethod(method.name, method.__doc__, parameters, graphs, refusals)


class _MethodRecorder(Recorder):
    """Adds calls of the layer's own methods and of its descendants'."""

    def __init__(
        self,
        tracer: _Tracer,
        layer: Layer,
        method: Method,
        parameters: tuple[Parameter, ...],
        training: bool,
    ) -> None:
        super().__init__(training=training)
        self.owner = self._layer = layer
        self._tracer = tracer
        self._family = first_paths(layer)
        self._result_types: dict[tuple[Graph, str], list[TensorType]] = {}
        self._open = {p.name: p.pattern for p in parameters if method.shapes is None}

    def knows(self, layer: Layer) -> bool:
        return layer in self._family

    def mode_of(self, layer: Layer) -> bool:
        if layer is not self._layer and self.knows(layer):
            self.graph.borrowed_modes[layer] = None
        return self.training

    def call(self, layer: Layer, method: Method, arguments: dict[str, Any]) -> Any:
        written = arguments
        if method.shapes is not None:
            traced = self._tracer.method(layer, method)
        elif found := self._tracer.for_call(layer, method, arguments):
            traced, arguments = found, {p.name: arguments[p.name] for p in found.parameters}
        else:
            return self._inline(layer, method, arguments)
        self._learn_shapes(traced, arguments)
        subject = label(layer, self._tracer.program.paths[layer])
        if refusal := traced.refusal(arguments):
            raise UnmetError(refusal)
        try:
            passed = checked_arguments(traced.parameters, arguments)
        except SpecError as error:
            raise SpecError(f"calling {subject}: {error}") from None
        graph = traced.graphs[Variant(self._training, frozenset(arguments.keys() - passed.keys()))]
        shapes = {k: v.type.shape if isinstance(v, Tensor) else v for k, v in passed.items()}
        given, key = Arguments(shapes), (graph, repr(shapes))
        is_new = key not in self._result_types  # twins in a row are called alike
        if is_new and (problem := broken_limit(graph, given)):
            raise SpecError(f"calling {subject}: {problem}")
        if (layer, traced.name) in self._tracer.inlined:
            return self._inline(layer, method, written | passed)
        self.graph.reads_training |= traced.reads_training
        if is_new:
            self._result_types[key] = [
                TensorType(given.shape(r.type.shape), r.type.dtype) for r in graph.results
            ]
        types = self._result_types[key]
        results = self.add(Call, [*passed.values()], types, layer, traced, graph, tuple(passed))
        if graph.named_tuple:
            return graph.named_tuple._make(results)
        return tuple(results) if graph.returns_tuple else results[0]

    def _inline(self, layer: Layer, method: Method, arguments: dict[str, Any]) -> Any:
        if layer is not self._layer:
            self.graph.inlined[layer] = None
        return super().call(layer, method, arguments)

    def _learn_shapes(self, callee: TracedMethod, arguments: dict[str, Any]) -> None:
        learned = {}
        for parameter, (name, own) in itertools.product(callee.parameters, self._open.items()):
            given, wanted, value = (
                arguments[parameter.name],
                parameter.pattern,
                self.graph.inputs.get(name),
            )
            if not (wanted and own and value and isinstance(given, Tensor)):
                continue
            if same_shape(given.type.shape, value.type.shape):
                dtype = wanted.dtype if given.value is value else own.dtype
                if _says_more(wanted, own, value.type.shape):
                    learned[name] = Pattern(wanted.entries, dtype)
                elif _is_open(own) and dtype != own.dtype == dtypes.FLOAT:
                    learned[name] = Pattern(own.entries, dtype)
        if learned and not self.padded:
            raise _LearnedShapes(learned)


def _is_open(pattern: Pattern | None) -> bool:
    return pattern is not None and len(pattern.entries) == 1 and is_group(pattern.entries[0])


def _says_more(wanted: Pattern, own: Pattern, shape: Dims) -> bool:
    if _is_open(own):
        return not _is_open(wanted)
    fixes_rank = any(map(is_group, own.entries)) and not any(map(is_group, wanted.entries))
    return fixes_rank and could_fit(shape, wanted.entries, {})


def _parameters_for(method: Method, arguments: dict[str, Any]) -> tuple[Parameter, ...] | None:
    """The signature that a call implies, or None if it passes more than tensors.

    Last arguments that have their defaults are left out.
    """
    names: dict[Any, str] = {}

    def entry(size: Any) -> int | str:
        if isinstance(size, int):
            return size
        is_axes = isinstance(size, Axes)
        count = sum(name.startswith("...") == is_axes for name in names.values())
        name = f"...{count or ''}" if is_axes else f"size_{count}"
        return names.setdefault(size if is_axes else size.terms, name)

    parameters, passed = [], dict(arguments)
    for declared in [*method.signature.parameters.values()][::-1]:
        if passed[declared.name] is not declared.default:
            break
        del passed[declared.name]
    for name, given in passed.items():
        if not isinstance(given, Tensor) or given.dtype not in (
            dtypes.FLOAT,
            dtypes.INT,
            dtypes.BOOL,
        ):
            return None
        parameters.append(
            Parameter(name, Pattern(tuple(map(entry, given.type.shape)), given.dtype))
        )
    return tuple(parameters) or None


def checked_arguments(
    parameters: tuple[Parameter, ...], arguments: dict[str, Any]
) -> dict[str, Any]:
    """The arguments that are not None, as tensors of the declared dtypes and as sizes."""
    passed: dict[str, Any] = {}
    names: dict[str, Any] = {}
    for parameter in parameters:
        name, pattern, given = parameter.name, parameter.pattern, arguments[parameter.name]
        if given is None and parameter.optional:
            continue
        if pattern is None:
            if not isinstance(given, int | Size):
                raise SpecError(f"{name} is a size, but was given {given!r}. Pass an int.")
            passed[name] = given
            continue
        tensor = as_tensor(given)
        if pattern.dtype != (dtypes.FLOAT if dtypes.is_float(tensor.dtype) else tensor.dtype):
            raise SpecError(
                f"{name} has dtype {tensor.dtype}, but should have dtype {pattern.dtype}. "
                "Convert it with ops.astype."
            )
        earlier = dict(names)
        if not could_fit(tensor.type.shape, pattern.entries, names):
            raise SpecError(mismatch(name, tensor.type.shape, pattern.entries, earlier))
        passed[name] = ops.astype(tensor, pattern.dtype)
    return passed
