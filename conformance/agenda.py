"""The cases of one subject, and what the reference expects of each. All backends share it."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from isolayer.conformance.cases import Case, is_empty
from isolayer.conformance.oracle import Expectation, expect, gradient_sources
from isolayer.conformance.subject import Subject
from isolayer.conformance.tape import Source
from isolayer.spec.lost_gradients import Cut, expecting_gradients, lost_gradients

_FEWEST_CASES_FOR_ZERO = 8


class Agenda:
    def __init__(
        self, subject: Subject, given: Sequence[Case], drawn: Sequence[Case], probes: bool
    ) -> None:
        """With `probes`, the arrays take turns at a finite difference."""
        self.subject, self.cases, self._given = subject, [*given, *drawn], given
        self._lock = threading.Lock()
        self._expected: dict[tuple[Case, str], Expectation] = {}
        self._probed: dict[Case, list[Source]] = {}
        self._by_form: dict[Any, list[Case]] = defaultdict(list)
        for case in drawn:
            self._by_form[self.form(case)].append(case)
        for cases in [*self._by_form.values(), *([case] for case in given)] if probes else ():
            sources = list(gradient_sources(subject, cases[0]))
            each = math.ceil(len(sources) / len(cases))
            for turn, case in enumerate(cases):
                self._probed[case] = [
                    sources[(turn * each + n) % len(sources)] for n in range(each)
                ]

    def form(self, case: Case) -> Any:
        """Cases of one form run the same code."""
        return case.method, self.subject.variant(case)

    def expected(self, case: Case, precision: str = "float32") -> Expectation:
        with self._lock:
            if (case, precision) not in self._expected:
                probed = self._probed.get(case, ()) if precision == "float32" else ()
                rounded = self.subject.rounded(case, precision)
                self._expected[case, precision] = expect(self.subject, rounded, precision, probed)
            return self._expected[case, precision]

    def sample(self, count: int) -> list[Case]:
        """For the costly checks: the user's cases, and a few of each form that can be judged."""
        chosen = list(self._given)
        forms = Counter((method, variant.training) for method, variant in self._by_form)
        for at, ((method, variant), cases) in enumerate(self._by_form.items()):
            share = math.ceil(count / forms[method, variant.training])
            # These two share a shape and have drawn fields. The second has a large offset.
            preferred = cases[1:4:2][:: -1 if share == 1 and at % 2 else 1]
            order = list(dict.fromkeys([*preferred, *cases]))
            order.sort(key=lambda case: (is_empty(case), bool(self.expected(case).gradient_doubt)))
            chosen += order[:share]
        return chosen

    def unreached(self) -> dict[str, Cut]:
        """The trainables that no gradient reaches, by the graph or else in any case."""
        found = lost_gradients(self.subject.program)
        drawn = [self.expected(case) for cases in self._by_form.values() for case in cases]
        judged = [e for e in drawn if not e.gradient_doubt and not is_empty(e.case)]
        if not drawn or len(judged) < _FEWEST_CASES_FOR_ZERO * len(self._by_form):
            return found
        for path in expecting_gradients(self.subject.program):
            zeros = [expected.gradients[Source(path, is_field=True)].zeros for expected in drawn]
            if zeros[0].size and all(map(np.all, zeros)):
                found.setdefault(path, Cut(f"its gradient is exactly 0 in all {len(drawn)} cases"))
        return found
