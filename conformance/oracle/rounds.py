"""`Round`: as many cases as fit in memory together, with what the reference expects of each."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from isolayer.conformance.cases.case import Case, is_empty
from isolayer.conformance.cases.costs import BULKY, Cost
from isolayer.conformance.cases.tape import Source
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.oracle.expectations import Expectation, expect, gradient_sources

GIVEN, USUAL, SPECIAL, LARGE = "given", "usual", "special", "large"
SAMPLE_SIZE, DEEP_SAMPLE_SIZE = 2, 5  # usual cases of each method and mode, for the costly checks
_LEAST_EFFORT = 300_000  # of a backend, on the smallest case


class PlannedCase(NamedTuple):
    """A case that is not drawn yet: the fields of all cases may not fit in memory."""

    draw: Callable[[], Case]
    cost: Cost
    kind: str
    turn: int = 0
    turns: int = 1  # the usual cases of its form
    most_probes: float = math.inf
    is_cast: bool = True  # if it is in the sample

    @property
    def leads_sample(self) -> bool:
        """The costly checks of a form run in the round of this case."""
        return self.kind == GIVEN or (self.kind == USUAL and self.turn == min(1, self.turns - 1))

    @property
    def effort(self) -> float:
        """An estimate for the progress bar, of all the checks that run on every case."""
        effort: float = _LEAST_EFFORT + self.cost.work
        is_new_shape = self.kind == LARGE or (self.kind == USUAL and self.turn < 2)
        return effort + self.cost.compilation / 4 if is_new_shape else effort

    @property
    def sample_effort(self) -> float:
        """The same estimate for each of the checks that run on a sample."""
        is_sampled = self.leads_sample or self.kind == LARGE
        return self.cost.work / 2 + self.cost.compilation / 8 if is_sampled else 0


class Round:
    """Drawn cases, and their expectations, which all backends share."""

    def __init__(self, traced: TracedSpec, planned: Sequence[PlannedCase], probes: bool) -> None:
        """With `probes`, the arrays take turns at a finite difference."""
        self.traced, self._lock = traced, threading.Lock()
        self.cases = {each.draw(): each for each in planned}
        self._expected: dict[tuple[Case, str], Expectation] = {}
        self._probed: dict[Case, list[Source]] = {}
        for case in self.of_kind(GIVEN, USUAL) if probes else ():
            sources, each = list(gradient_sources(traced, case)), self.cases[case]
            count = int(min(math.ceil(len(sources) / each.turns), each.most_probes))
            first = each.turn * math.ceil(len(sources) / each.turns)
            self._probed[case] = [sources[(first + n) % len(sources)] for n in range(count)]

    def of_kind(self, *kinds: str) -> list[Case]:
        return [case for case, planned in self.cases.items() if planned.kind in kinds]

    def expected(self, case: Case, precision: str = "float32") -> Expectation:
        with self._lock:
            if (case, precision) not in self._expected:
                if precision != "float32" and self.traced.cost(case).work > BULKY:
                    # A round has room for only one cast.
                    self._expected = {k: e for k, e in self._expected.items() if k[1] == "float32"}
                probed = self._probed.get(case, ()) if precision == "float32" else ()
                rounded = self.traced.rounded(case, precision)
                self._expected[case, precision] = expect(self.traced, rounded, precision, probed)
            return self._expected[case, precision]

    def sample(self, count: int) -> list[Case]:
        """For the costly checks: the user's cases, and a few of each form that can be judged."""
        chosen, by_form = self.of_kind(GIVEN), defaultdict(list)
        for case in self.of_kind(USUAL):
            by_form[self.traced.form(case)].append(case)
        for at, ((method, variant), cases) in enumerate(by_form.items()):
            leads = [case for case in cases if self.cases[case].leads_sample]
            if not leads:
                continue
            variants = self.traced.methods[method].graphs
            share = math.ceil(count / sum(other.training == variant.training for other in variants))
            # These two share a shape and have drawn fields. The second has a large offset.
            preferred = [case for case in cases if self.cases[case].turn in (1, 3)]
            if share == 1 and at % 2:  # forms take turns at the two
                preferred.reverse()
            order = list(dict.fromkeys([*preferred, *cases]))
            order.sort(key=lambda c: (is_empty(c), bool(self.expected(c).gradients_skipped)))
            chosen += order[:share]
        return chosen
