"""Which trainables no gradient reaches, by the graph or else in any case."""

from isolayer.conformance.cases.case import is_empty
from isolayer.conformance.cases.tape import Source
from isolayer.conformance.cases.traced_spec import Subject
from isolayer.conformance.oracle.rounds import USUAL, Agenda
from isolayer.spec.passes.lost_gradients import Cut, expecting_gradients, lost_gradients

_FEWEST_CASES_FOR_ZERO = 8


class Reach:
    """Gathers the evidence of each round."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._forms = subject, set[object]()
        self._zeros = [p for p in expecting_gradients(subject.program) if subject.initial[p].size]
        self._drawn = self._judged = 0

    def add(self, agenda: Agenda) -> None:
        for case in agenda.of_kind(USUAL):
            expected = agenda.expected(case)
            self._forms.add(agenda.form(case))
            self._drawn += 1
            self._judged += not (expected.gradient_doubt or is_empty(case))
            gradients = expected.gradients
            self._zeros = [p for p in self._zeros if gradients[Source(p, True)].zeros.all()]

    def unreached(self) -> dict[str, Cut]:
        found = lost_gradients(self._subject.program)
        if self._drawn and self._judged >= _FEWEST_CASES_FOR_ZERO * len(self._forms):
            for path in self._zeros:
                found.setdefault(path, Cut(f"its gradient is exactly 0 in all {self._drawn} cases"))
        return found
