"""`Plan`: the cases that a spec gets within budgets of work and memory, and those left out."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from isolayer.conformance.cases.costs import BULKY, Cost
from isolayer.conformance.cases.extremes import large_case, special_cases
from isolayer.conformance.cases.generator import CaseGenerator, generators
from isolayer.conformance.cases.large_shapes import Enlargement, enlargements
from isolayer.conformance.cases.shapes import with_entries
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.oracle.rounds import GIVEN, LARGE, SPECIAL, USUAL, PlannedCase
from isolayer.conformance.settings import EXAMPLES, Settings

# In the units of `Cost.work`, for each kind of case. A deep run has several times as much.
_BUDGETS, _DEEPER = {USUAL: 80_000_000, SPECIAL: 75_000_000, LARGE: 100_000_000}, 4
_MOST_ENTRIES = 1 << 24  # of one case beside the fields, which is about 0.7 GB at the peak
_MOST_WORK = 40_000_000  # of one large case
_MOST_OPAQUE = 1 << 13  # the square of which must still fit in memory
_MOST_HELD = 8_000_000  # entries in one round; each takes some 20 bytes, and 16 for each backend
_FEWEST_TURNS = 2  # the initial fields, and drawn ones
_MOST_PROBES = 4  # finite differences in a bulky case


class Plan:
    def __init__(self, traced: TracedSpec, settings: Settings) -> None:
        self.traced, self.left_out = traced, list[str]()
        self._settings = settings
        self._budgets = {k: n * (_DEEPER if settings.deep else 1) for k, n in _BUDGETS.items()}
        given = [traced.checked(case) for case in settings.cases]
        self._planned = [
            PlannedCase(functools.partial(dataclasses.replace, case), traced.cost(case), GIVEN)
            for case in given
        ]
        found = list(generators(traced, settings.examples, settings.domains, settings.deep))
        for generator in found:
            self._drop_costly_shapes(generator)
        self._planned += self._usual(found)
        if settings.examples >= EXAMPLES:
            self._planned += self._special(found)
            self._planned += self._large(found) if settings.enlarges else []
        elif found:
            self.left_out.append(f"special values and large sizes, which need {EXAMPLES} examples")

    def rounds(self) -> list[list[PlannedCase]]:
        """The cases of a round are in memory together, with all that each backend gave for them."""
        rounds: list[list[PlannedCase]] = [[]]
        held = 0
        for planned in self._planned:
            size = self.traced.weights + max(planned.cost.entries - self.traced.weights, 0) // 8
            if rounds[-1] and held + size > _MOST_HELD:
                rounds, held = [*rounds, []], 0
            rounds[-1].append(planned)
            held += size
        return rounds

    def _fits(self, cost: Cost) -> bool:
        return cost.entries - self.traced.weights <= _MOST_ENTRIES

    def _drop_costly_shapes(self, generator: CaseGenerator) -> None:
        filled = with_entries(generator.shapes)
        if dropped := [shapes for shapes in filled if not self._fits(generator.cost(shapes))]:
            kept = [shapes for shapes in filled if shapes not in dropped]
            kept = kept or [min(filled, key=lambda shapes: generator.cost(shapes).entries)]
            empty = [shapes for shapes in generator.shapes if shapes not in filled]
            generator.shapes = kept + empty if kept[1:] else kept
            if len(kept) < len(filled):
                count = f"{len(filled) - len(kept)} of {len(filled)}"
                self.left_out.append(
                    f"{count} shapes of {generator.method.name}, for lack of memory"
                )

    def _usual(self, found: Sequence[CaseGenerator]) -> Iterator[PlannedCase]:
        """Every form gets the same turns. A number of examples that was asked for is kept."""
        costs = [[d.cost(d.shapes[d.shape_at(t)]) for t in range(d.turns)] for d in found]
        turns = most = max(map(len, costs), default=0)
        while self._settings.scales and turns > _FEWEST_TURNS:
            if sum(cost.work for own in costs for cost in own[:turns]) <= self._budgets[USUAL]:
                break
            turns -= 1
        if turns < most:
            self.left_out.append(
                f"all but {turns} of the {most} usual cases of each method and mode, to save time; "
                "examples= or --examples sets their number"
            )
        is_bulky = self.traced.weights > BULKY
        # The last form of a method is in training, with the most code.
        cast = {d.method.name: d for d in found}.values() if is_bulky else found
        for generator, own in zip(found, costs, strict=True):
            count, is_cast = min(turns, len(own)), any(generator is other for other in cast)
            for turn, cost in enumerate(own[:count]):
                draw = functools.partial(generator.usual_case, turn)
                probes = _MOST_PROBES if is_bulky else math.inf
                yield PlannedCase(draw, cost, USUAL, turn, count, probes, is_cast)
        trained = sum(field.role == "trainable" for field in self.traced.fields.values())
        if is_bulky and trained > turns * _MOST_PROBES > 0 and "gradients" in self._settings.checks:
            self.left_out.append(f"finite differences of all but {turns * _MOST_PROBES} arrays")
        if len(cast) < len(found) and "dtype" in self._settings.checks:
            self.left_out.append("casts in all but one mode and form of each method, to save time")

    def _special(self, found: Sequence[CaseGenerator]) -> Iterator[PlannedCase]:
        # Each kind comes once before any comes again in another form.
        ranked = [(d.cost(each.shapes), each) for d in found for each in special_cases(d)]
        left, dropped, taken = self._budgets[SPECIAL], Counter[str](), Counter[str]()
        for cost, special in ranked:
            if cost.work <= left or not taken:
                left -= cost.work
                taken[special.what] += 1
                yield PlannedCase(special.draw, cost, SPECIAL)
            else:
                dropped[special.what] += 1
        if self.traced.weights > BULKY and {"compiled", "kernels"} & {*self._settings.checks}:
            self.left_out.append("compilers and kernels on special values, to save time")
        if dropped:
            kinds = (f"{what} ({n} of {n + taken[what]} cases)" for what, n in dropped.items())
            self.left_out.append(f"{', '.join(kinds)}, to save time")

    def _large(self, found: Sequence[CaseGenerator]) -> Iterator[PlannedCase]:
        def is_affordable(cost: Cost) -> bool:
            return self._fits(cost) and cost.work <= _MOST_WORK and cost.opaque <= _MOST_OPAQUE

        # The forms with every optional argument have every size.
        choices: list[tuple[CaseGenerator, Enlargement]] = []
        for generator in sorted(found, key=lambda generator: len(generator.variant.absent)):
            filled = with_entries(generator.shapes)
            grown = enlargements(
                generator.method, generator.graph, filled, generator.domains, is_affordable
            )
            choices += [(generator, each) for each in grown]
        left, names, forms = self._budgets[LARGE], Counter[str](), Counter[int]()
        skipped: list[str] = []
        while choices:
            # Each size comes once before any comes again, and the forms take turns.
            generator, each = min(choices, key=lambda c: (names[c[1].name], forms[id(c[0])]))
            choices = [choice for choice in choices if choice[1] is not each]
            size_name = f"{each.name} in {generator.method.name}"
            cost = generator.cost(each.shapes) if each.shapes else Cost()
            if each.shapes and names and cost.work + cost.compilation > left:
                skipped.append(size_name)
                continue
            if each.is_cut:
                sizes = f"sizes past {each.size:,}" if each.size else "large sizes"
                self.left_out.append(f"{sizes} for {size_name}, to save memory and time")
            if each.shapes is None:
                continue
            left -= cost.work + cost.compilation
            names[each.name] += 1
            forms[id(generator)] += 1
            yield PlannedCase(functools.partial(large_case, generator, each.shapes), cost, LARGE)
        if skipped:
            count = f"{len(skipped)} of {len(skipped) + names.total()}"
            which = ", ".join(dict.fromkeys(skipped))
            more = "" if self._settings.deep else "; deep=True or --deep runs more"
            self.left_out.append(f"{count} large cases, to save time ({which}){more}")
