"""`CaseGenerator`: makes the usual cases, from recipes that Hypothesis draws."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies

from isolayer.conformance.cases import styles
from isolayer.conformance.cases.arrays import stored_as
from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.costs import Cost, cost_of
from isolayer.conformance.cases.shapes import Shapes, admissible_shapes, has_no_entries, size_names
from isolayer.conformance.cases.styles import Domain, Style
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.spec import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import TracedMethod, Variant
from isolayer.spec.ir.values import Array
from isolayer.spec.structure import label

_LAYOUTS = {5: "transposed", 9: "gapped", 12: "broadcast", 15: "transposed", 19: "gapped"}
_NARROW_INTS = {2: ["int32"], 6: ["uint8", "int8"]}
_ROUND = 25  # the turns after which offsets and layouts repeat


class Recipe(NamedTuple):
    """The random choices behind one case."""

    entropy: int
    is_dirty: bool  # weights hold other values than 0 under their masks
    picks: Sequence[int]  # of styles


def numbers(bits: int) -> strategies.SearchStrategy[int]:
    """Random ints. `integers` would mix in constants from source files, and no seed repeat."""
    flags = strategies.tuples(*[strategies.booleans()] * bits)
    return flags.map(lambda drawn: sum(flag << place for place, flag in enumerate(drawn)))


def recipes(fields: int) -> strategies.SearchStrategy[Recipe]:
    # Large models reuse picks, since Hypothesis bounds the size of an example.
    picks = strategies.tuples(*[numbers(3)] * min(fields + 3, 64))
    return strategies.builds(Recipe, numbers(24), strategies.booleans(), picks)


def _sizes(traced: TracedSpec) -> set[str]:
    return {name for method in traced.methods.values() for name in size_names(method)}


def domain_names(traced: TracedSpec) -> list[str]:
    arguments = (p.name for m in traced.methods.values() for p in m.parameters if not p.is_flag)
    return list(dict.fromkeys([*arguments, *sorted(_sizes(traced)), *traced.fields]))


def check_domains(traced: TracedSpec, domains: Mapping[str, Domain]) -> None:
    sizes, known = _sizes(traced), domain_names(traced)
    for name, domain in domains.items():
        if name not in known:
            raise SpecError(
                f"{name!r} has a domain, but is no argument, run-time size or field. "
                f"Use one of: {', '.join(known)}."
            )
        styles.check_domain(name, domain)
        if name in sizes and callable(domain):
            raise SpecError(f"the size {name} has a function as its domain. Give (least, most).")


@dataclass
class CaseGenerator:
    """Cases of one method, in one mode and with one set of optional arguments and flags."""

    traced: TracedSpec
    method: TracedMethod
    variant: Variant
    domains: Mapping[str, Domain]
    deep: bool = False
    recipes: Sequence[Recipe] = ()  # of the usual cases, by turn

    def __post_init__(self) -> None:
        self.graph, self.turns = self.method.graphs[self.variant], len(self.recipes)
        self.shapes = admissible_shapes(
            self.method, self.variant, self.traced.seed, self.domains, self.deep
        )
        if not self.shapes:
            raise SpecError(
                f"{label(self.traced.spec, '')}: no drawn shapes meet the limits of "
                f"{self.method.name}. State its fixed sizes in @shaped, or give each run-time "
                'size a domain, as in domains={"time": (64, 64)}.'
            )
        operands = (x for node in self.traced.applied() for x in node.inputs)
        self._numbers = sorted(
            {float(x) for x in operands if isinstance(x, int | float) and x == x}
        )

    def shape_at(self, turn: int) -> int:
        """The first two shapes come twice, and an empty batch only once."""
        order = [0, 1, 0, 1, *range(2, len(self.shapes))]
        if turn < len(order):
            return order[turn] % len(self.shapes)
        filled = [at for at, shapes in enumerate(self.shapes) if not has_no_entries(shapes)] or [0]
        return filled[turn % len(filled)]

    def mode_at(self, index: int) -> bool:
        """Whether to train. A port may have modes where the spec has none, so those alternate.

        Each shape keeps to one mode, so that it is compiled once.
        """
        return self.variant.training if self.method.reads_training else bool(index % 2)

    def cost(self, shapes: Shapes) -> Cost:
        return cost_of(self.graph, shapes)

    def usual_case(self, turn: int) -> Case:
        training = self.mode_at(self.shape_at(turn) if self.shapes[1:] else turn)
        return self.case(turn, self.recipes[turn], training)

    def case(self, turn: int, recipe: Recipe, training: bool, shapes: Shapes | None = None) -> Case:
        """The case's number, `turn`, cycles through shapes, styles and layouts."""
        rng = np.random.default_rng([self.traced.seed, turn, recipe.entropy])
        picks, layout = itertools.cycle(recipe.picks), _LAYOUTS.get(turn % _ROUND, "contiguous")

        def draw(name: str, choices: Sequence[Style], pick: int, like: Array) -> Array:
            # A tie survives a layer only if every array has few bits, which chance seldom gives.
            is_tied = turn % 4 == 2 and styles.tied in choices
            style = styles.tied if is_tied else choices[pick % len(choices)]
            x = np.array(style(rng, like), like.dtype)
            return styles.within(self.domains[name], x, rng) if name in self.domains else x

        shapes, absent = shapes or self.shapes[self.shape_at(turn)], self.variant.absent
        arguments: dict[str, Any] = {
            p.name: p.name not in absent if p.is_flag else shapes[p.name]
            for p in self.method.parameters
        }
        led: set[str] = set()  # the first argument of each dtype takes the styles in turn
        for parameter in self.method.parameters:
            name, shape = parameter.name, arguments[parameter.name]
            if parameter.pattern is None or shape is None:
                continue
            dtype, pick = parameter.pattern.dtype, next(picks)
            if parameter.is_number:
                usual = parameter.default if isinstance(parameter.default, float) else 1
                x = draw(name, styles.NUMBERS, turn and pick, np.array(usual, np.float32))
                arguments[name] = x if turn % _ROUND else float(x)  # Python's, as most callers have
                continue
            choices = styles.of_argument(dtype, self._numbers)
            if stored := parameter.pattern.stored:
                choices = styles.of_integers(stored)
            if dtype not in led:
                pick = turn if turn > 1 else 0
                if dtype == dtypes.FLOAT and turn % _ROUND in (3, 20):
                    choices = (styles.offset,)
            x = draw(name, choices, pick, np.ones(shape, stored_as(dtype)))
            if dtype == dtypes.INT:
                x = _narrowed(x, [stored] if stored else _NARROW_INTS.get(turn % _ROUND, ()))
            is_repeated = layout == "broadcast" and not led and x.ndim > 1
            arguments[name] = np.repeat(x[:1], len(x), 0) if is_repeated else x
            led.add(dtype)
        fields: dict[str, Array] = {}
        for path, field in self.traced.fields.items() if turn else ():
            pick = turn - 1 if field.dtype == dtypes.BOOL and not fields else next(picks)
            fields[path] = draw(path, styles.of_field(field), pick, self.traced.initial[path])
            if field.mask and not recipe.is_dirty:
                fields[path][~fields[field.mask]] = 0
        seed = int(rng.integers(2**16))
        return Case(arguments, self.method.name, training, fields, layout, seed)


def _narrowed(x: Array, kinds: Sequence[str]) -> Array:
    """In the first of these dtypes that holds its values, if one does."""
    return next((x.astype(kind) for kind in kinds if (x.astype(kind) == x).all()), x)


def draw_cases(
    traced: TracedSpec, examples: int, domains: Mapping[str, Domain], deep: bool = False
) -> Iterator[Case]:
    for generator in generators(traced, examples, domains, deep):
        yield from map(generator.usual_case, range(generator.turns))


def generators(
    traced: TracedSpec, examples: int, domains: Mapping[str, Domain], deep: bool = False
) -> Iterator[CaseGenerator]:
    """A generator of `examples` cases for each method, mode and set of optional arguments.

    More than two sets of optional arguments get half as many each, unless the run is deep.
    """
    check_domains(traced, domains)
    drawn = _recipes_for(len(traced.fields), examples, traced.seed) if examples else []
    for method in traced.methods.values() if drawn else ():
        has_many_forms = len({variant.absent for variant in method.graphs}) > 2
        own = drawn[: math.ceil(examples / 2)] if has_many_forms and not deep else drawn
        for variant in method.graphs:
            if method.reads_training or not variant.training:
                yield CaseGenerator(traced, method, variant, domains, deep, own)


@functools.lru_cache(64)
def _recipes_for(fields: int, count: int, seed: int) -> list[Recipe]:
    found: list[Recipe] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(recipes(fields))
    def collect(example: Recipe) -> None:
        found.append(example)

    collect()
    return found
