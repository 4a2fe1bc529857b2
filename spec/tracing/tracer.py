"""Traces every method of a tree of layers, once for each mode and set of optional arguments."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import Any

from isolayer.spec.errors import SpecError, UnmetError, warn_at
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import is_group
from isolayer.spec.ir.graph import Call, Graph, Program, TracedMethod, Variant
from isolayer.spec.ir.patterns import Pattern, could_fit
from isolayer.spec.ir.shapes import Arguments, Dims, TensorType, same_shape
from isolayer.spec.ir.signatures import absent_from, arguments_of, flattened, has_only_tensors
from isolayer.spec.ir.sizes import Axes
from isolayer.spec.layer import Layer
from isolayer.spec.methods import Method, Parameter
from isolayer.spec.passes.accumulators import summing_methods, widen_accumulators
from isolayer.spec.passes.frozen_fields import find_frozen_fields
from isolayer.spec.passes.masks import fuse_masks
from isolayer.spec.passes.mixed_precision import cast_products, part_biases
from isolayer.spec.passes.requirements import broken_limit
from isolayer.spec.passes.segments import fuse_segments
from isolayer.spec.passes.top_k import fuse_top_k
from isolayer.spec.structure import (
    evaluating_layers,
    first_paths,
    label,
    methods_of,
    refuse_shared_defaults,
    statics_of,
    structure_of,
)
from isolayer.spec.tensor import Tensor
from isolayer.spec.tracing.adapters import FactoringRecorder
from isolayer.spec.tracing.calls import (
    NeedsInliningError,
    as_seen,
    as_traced,
    checked_arguments,
    implied_parameters,
    require_tensors,
    without_changes,
)
from isolayer.spec.tracing.method_table import MethodTable, Signature
from isolayer.spec.tracing.recorder import fused_again
from isolayer.spec.tracing.retraces import fingerprint, verified
from isolayer.spec.tracing.run import blamed
from isolayer.spec.tracing.twins import find_twins
from isolayer.spec.writes import WriteLog


def trace(
    root: Layer, for_kernels: bool = True, twins_once: bool = False, compute: str | None = None
) -> Program:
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
    if has_changed or tracer.table.has_shared_unlike_buffers():
        twins_once, tracer = False, _with_every_method(_Tracer(root, False))
    while summing := summing_methods(tracer.program) - tracer.inlined:
        tracer = _with_every_method(_Tracer(root, twins_once, tracer.inlined | summing))
    if not tracer.program.methods[root]:
        raise SpecError(f"{type(root).__name__} has no method to run. Give it `forward`.")
    if "forward" in tracer.program.methods[root] and type(root).__call__ is not Layer.__call__:
        tracer.refuse_work_in_call(root)
    widen_accumulators(tracer.program, fused_again)
    find_frozen_fields(tracer.program)
    tracer.program.compute = compute
    if compute:
        part_biases(tracer.program)
    if for_kernels:
        fuse_top_k(tracer.program)
        fuse_masks(tracer.program)
        fuse_segments(tracer.program, fused_again)
    if compute:
        cast_products(tracer.program, compute)
    return tracer.program


def _with_every_method(tracer: _Tracer) -> _Tracer:
    for layer in tracer.program.paths:
        for method in methods_of(layer).values():
            # Further down, a method without @shaped exists only if some caller gives it shapes.
            is_declared = layer is tracer.program.root or method.shapes is not None
            if is_declared and _is_offered(layer, method):
                tracer.method(layer, method)
    return tracer


def _is_offered(layer: Layer, method: Method) -> bool:
    if method.when is None:
        return True
    statics = structure_of(layer).statics
    if method.when not in statics:
        raise SpecError(
            f"{type(layer).__name__}.{method.name} has when={method.when!r}, which is no static "
            f"field. Name one of: {', '.join(statics)}."
        )
    return bool(statics[method.when])


class _LearnedShapes(BaseException):
    """Restarts a `forward` without @shaped, now that a child has said what it takes."""

    def __init__(self, learned: dict[str, list[Parameter]]) -> None:
        self._learned = learned  # what stands in place of a parameter

    def applied_to(self, parameters: tuple[Parameter, ...]) -> tuple[Parameter, ...]:
        return tuple(new for p in parameters for new in self._learned.get(p.name, [p]))


class _Tracer:
    def __init__(
        self, root: Layer, twins_once: bool, inlined: Set[tuple[Layer, str]] = frozenset()
    ) -> None:
        paths, self.inlined = first_paths(root), inlined
        self.program = Program(root, paths, {layer: {} for layer in paths})
        self.program.twins = find_twins(paths) if twins_once else {}
        self.table, self.evaluating = MethodTable(self.program), evaluating_layers(root)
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
            parameters = from_caller or method.parameters(layer, statics_of(layer))
            while True:
                try:
                    result = self._traced(layer, method, parameters, bool(from_caller))
                    break
                except _LearnedShapes as learned:
                    parameters = learned.applied_to(parameters)
                    self.table.forget_after(earlier)
        self._open.remove(key)
        return dataclasses.replace(result, name=name, is_overload=name != method.name, layer=layer)

    def for_call(self, layer: Layer, method: Method, parameters: Signature) -> TracedMethod | None:
        """A method without @shaped, for a call's signature. None if it has to be inlined."""
        if parameters is None:
            return None
        is_first = self.table.name_for(layer, method.name, parameters) == method.name
        is_whole = len(parameters) == len(method.signature.parameters)
        is_plain = is_first and is_whole and has_only_tensors(parameters)
        if not is_plain and any(layer is running for running, _ in self._open):
            return None
        earlier, running = self.table.mark(), set(self._open)
        try:
            return self.method(layer, method, parameters)
        except SpecError as error:  # it may work inlined, as it does if it returns a number
            if is_plain and not isinstance(error.__context__, NeedsInliningError):
                raise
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
            return fingerprint(recorder.record_method(function, invoke, variant.absent))

        with blamed(root, "", "__call__"):
            forward = functools.partial(method, root)
            if any(graph_of(root, each) != graph_of(forward, each) for each in traced.graphs):
                raise SpecError(
                    "it computes something else than `forward`, which is all that a call of the "
                    "model runs. Move that work into `forward`."
                )

    def _traced(
        self, layer: Layer, method: Method, parameters: tuple[Parameter, ...], is_implied: bool
    ) -> TracedMethod:
        writes = WriteLog()

        def invoke(arguments: dict[str, Any]) -> Any:
            call = functools.partial(method.invoke, layer)
            if not is_implied:
                return without_changes(call, arguments, lends_tensors=False)
            result = without_changes(call, arguments, lends_tensors=True)
            require_tensors(result, parameters)
            return result

        def record_once(variant: Variant, padded: Axes | None = None) -> _MethodRecorder:
            recorder = _MethodRecorder(self, layer, method, parameters, variant.training)
            recorder.padded, recorder.writes = padded, WriteLog() if padded else writes
            recorder.record_method(method.function, invoke, variant.absent)
            return recorder

        def record(variant: Variant) -> Graph:
            return verified(functools.partial(record_once, variant), subject, method.function)

        subject = f"{label(layer, self.program.paths[layer])}, in {method.name}"
        graphs, unmet = {}, {}
        choices = [x.leaves for x in arguments_of(parameters) if x.is_a_choice]
        for omitted in itertools.product((False, True), repeat=len(choices)):
            absent = frozenset(p.name for own in itertools.compress(choices, omitted) for p in own)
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


class _MethodRecorder(FactoringRecorder):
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
        self.evaluating, self.is_in_frozen = tracer.evaluating, layer in tracer.evaluating
        self._family = first_paths(layer)
        self._result_types: dict[tuple[Graph, str], list[TensorType]] = {}
        self._parameters, self._is_root = parameters, layer is tracer.program.root
        self._open = [p for p in parameters if method.shapes is None and not p.is_plain]

    def record_method(
        self, function: Any, invoke: Callable[[dict[str, Any]], Any], absent: frozenset[str]
    ) -> Graph:
        flags = {p.name: p.name not in absent for p in self._parameters if p.is_flag}
        self.graph.flags = flags
        return self.record(
            function,
            lambda inputs: invoke(as_traced(self._parameters, inputs | flags)),
            [p for p in self._parameters if not p.is_flag],
            absent,
        )

    def knows(self, layer: Layer) -> bool:
        return layer in self._family

    def mode_of(self, layer: Layer) -> bool:
        if self.evaluates(layer):
            return False
        if layer is not self._layer and self.knows(layer):
            self.graph.borrowed_modes[layer] = None
        return self.training

    def call(self, layer: Layer, method: Method, arguments: dict[str, Any]) -> Any:
        if method.shapes is not None:
            traced = self._tracer.method(layer, method)
        elif found := self._tracer.for_call(
            layer, method, implied_parameters(method, arguments, bool(self.graph.flags))
        ):
            traced = found
        else:
            return self._inline(layer, method, arguments)
        self._learn_nests(traced, arguments)
        subject = label(layer, self._tracer.program.paths[layer])
        with _calling(subject):
            leaves = flattened(traced.parameters, arguments)
        self._learn_shapes(traced, leaves)
        with _calling(subject):
            flags = checked_arguments([p for p in traced.parameters if p.is_flag], leaves)
        if refusal := traced.refusal(leaves):
            raise UnmetError(refusal)
        with _calling(subject):
            checked = checked_arguments(traced.parameters, leaves)
        graph = traced.graphs[Variant(self._training, absent_from(traced.parameters, leaves))]
        plain = flags | {name: x for name, x in checked.items() if isinstance(x, float)}
        passed = {name: x for name, x in checked.items() if name not in plain}
        shapes = {k: v.type.shape if isinstance(v, Tensor) else v for k, v in passed.items()}
        given, key = Arguments(shapes), (graph, repr(shapes))
        is_new = key not in self._result_types  # twins in a row are called alike
        if is_new and (problem := broken_limit(graph, given)):
            raise SpecError(f"calling {subject}: {problem}")
        broadcasts = any(p.pattern and p.pattern.broadcasts for p in traced.parameters)
        is_inlined = (layer, traced.name) in self._tracer.inlined
        is_inlined |= traced.reads_training and self.evaluates(layer)
        # Inside a loop, its draws must come from the loop's stream and not from its own.
        if is_inlined or (self.loop_stream and graph.has_effect):
            return self._inline(layer, method, arguments | as_seen(traced.parameters, checked))
        self.graph.reads_training |= traced.reads_training
        if is_new:
            self._result_types[key] = [
                TensorType(given.shape(r.type.shape), r.type.dtype) for r in graph.results
            ]
        types = self._result_types[key]
        for parameter in traced.parameters if broadcasts else ():
            if self._can_stay_narrow(parameter, traced.parameters, passed):
                passed[parameter.name] = passed[parameter.name].narrow
        details = layer, traced, graph, tuple(passed), plain
        assert graph.nest
        return graph.nest.filled(self.add(Call, [*passed.values()], types, *details))

    def _can_stay_narrow(
        self, wanted: Parameter, parameters: Sequence[Parameter], passed: dict[str, Any]
    ) -> bool:
        """Whether it gets an argument that has been broadcast here, and would do the same again."""
        narrow, inputs = getattr(passed.get(wanted.name), "narrow", None), self.graph.inputs
        if narrow is None or wanted.pattern is None:
            return False
        own = [p.pattern for p in self._parameters if inputs.get(p.name) is narrow.value]
        others = (p.pattern for p in parameters if p.name in passed and p is not wanted)
        known = {x for each in others if each and not each.broadcasts for x in each.entries}
        names = {x for x in wanted.pattern.entries if isinstance(x, str)}
        return own == [wanted.pattern] and names <= known

    def _inline(self, layer: Layer, method: Method, arguments: dict[str, Any]) -> Any:
        if layer is not self._layer:
            self.graph.inlined[layer] = None
        return super().call(layer, method, arguments)

    def _learn_nests(self, callee: TracedMethod, arguments: dict[str, Any]) -> None:
        """An argument that goes, as it is, where a nest is wanted is such a nest."""
        for wanted, own in itertools.product(arguments_of(callee.parameters), self._open):
            given = arguments[wanted.name]
            is_own = isinstance(given, Tensor) and given.value is self.graph.inputs.get(own.name)
            is_untold = _is_open(own.pattern) and own.nest.is_leaf and self._is_root
            if is_own and is_untold and not wanted.nest.is_leaf:
                leaves = [
                    dataclasses.replace(
                        own,
                        name=own.name + p.name.removeprefix(wanted.name),
                        pattern=p.pattern and p.pattern.exact(),
                        nest=wanted.nest,
                    )
                    for p in wanted.leaves
                ]
                raise _LearnedShapes({own.name: leaves})

    def _learn_shapes(self, callee: TracedMethod, arguments: dict[str, Any]) -> None:
        learned = {}
        for parameter, opened in itertools.product(callee.parameters, self._open):
            given, value = arguments[parameter.name], self.graph.inputs.get(opened.name)
            wanted, own = parameter.pattern and parameter.pattern.exact(), opened.pattern
            if not (wanted and own and value and isinstance(given, Tensor)):
                continue
            if parameter.pattern and parameter.pattern.broadcasts and not self._is_root:
                continue
            if same_shape(given.type.shape, value.type.shape):
                like = wanted if given.value is value else own
                if _says_more(wanted, own, value.type.shape):
                    pattern = dataclasses.replace(like, entries=wanted.entries)
                elif _is_open(own) and like.dtype != own.dtype == dtypes.FLOAT:
                    pattern = dataclasses.replace(like, entries=own.entries)
                else:
                    continue
                learned[opened.name] = [dataclasses.replace(opened, pattern=pattern)]
        if learned and not self.padded:
            raise _LearnedShapes(learned)


@contextmanager
def _calling(subject: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"calling {subject}: {error}") from None


def _is_open(pattern: Pattern | None) -> bool:
    return pattern is not None and len(pattern.entries) == 1 and is_group(pattern.entries[0])


def _says_more(wanted: Pattern, own: Pattern, shape: Dims) -> bool:
    if _is_open(own):
        return not _is_open(wanted)
    fixes_rank = any(map(is_group, own.entries)) and not any(map(is_group, wanted.entries))
    return fixes_rank and could_fit(shape, wanted.entries, {})
