"""A new check needs only its class and an entry in `CHECKS`."""

from isolayer.conformance import Case
from isolayer.conformance.cases.trials import as_layer
from isolayer.conformance.checks import CHECKS
from isolayer.conformance.checks.base import EveryCaseCheck
from isolayer.conformance.checks.verdicts import Verdict


class Bounded(EveryCaseCheck):
    name = "bounded"

    def judge(self, expected):
        seen, unfinished = self.plain_run(expected)
        if unfinished:
            return unfinished
        verdict = Verdict()
        if (seen.outputs[0] > 10).any():
            verdict.add(None, "the output is above 10")
        return verdict


def test_a_new_check_is_run_shrunk_and_reported(checked, monkeypatch):
    monkeypatch.setitem(CHECKS, Bounded.name, Bounded)
    spec, options = as_layer(lambda x: 2 * x, "n"), {"checks": ["bounded"], "examples": 0}
    [result] = checked(spec, ["torch"], cases=[Case({"a": [1, 2]})], **options).results
    assert (result.check, result.status, result.judged) == ("bounded", "passed", 1)
    [failure] = checked(spec, ["torch"], cases=[Case({"a": [1, 2, 7.2, 3]})], **options).failures
    assert str(failure) == "bounded on torch: the output is above 10, in forward(a=float32[1])"
    assert failure.case.arguments["a"].tolist() == [7]
