"""`roles`: an optimiser changes only the trainables, and a call changes only the buffers."""

import numpy as np

from isolayer.conformance.cases.tape import Source
from isolayer.conformance.checks.base import EveryCaseCheck
from isolayer.conformance.checks.experiments import SGD, Observation
from isolayer.conformance.checks.verdicts import Verdict, inequality
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.spec.ir.values import Array

_KEEPS_GRAPH = (
    "after the call, this buffer requires a gradient and so keeps the call's graph: "
    "detach what is stored in it"
)


class Roles(EveryCaseCheck):
    name = "roles"
    needs_training = True

    def judge(self, expected: Expectation) -> Verdict:
        if not (self.traced.fields or self.model.is_port):  # a port may have trainables of its own
            return Verdict.unjudged()
        skipped = expected.values_skipped if expected.buffers else None
        seen, unfinished = self.plain_run(expected, skipped)
        if unfinished:
            return unfinished
        verdict = Verdict.unless_skipped(skipped)
        given = self.traced.arrays(expected.case)
        verdict.same_fields("its initial value", seen.before, given, masks={})
        for name in seen.extra_trainables:
            verdict.add(name, "the optimiser gets this trainable, which the spec does not have")
        for path, field in self.traced.fields.items():
            called, trained = seen.after_call[path], seen.trained[path]
            if field.role == "buffer":
                _judge_buffer(verdict, seen, path)
            elif path not in seen.trainables:
                verdict.add(path, "this trainable is not among those that an optimiser gets")
            elif problem := inequality(
                called, given[path], given[field.mask] if field.mask else True
            ):
                text = f"the call changed this trainable, which {problem}"
                verdict.add(path, text, called, given[path])
            elif _is_due_to_change(expected, path, given[path]) and not inequality(trained, called):
                verdict.add(path, "the optimiser did not change this trainable")
        return verdict if expected.values_skipped else verdict.buffers(seen.after_call, expected)


def _judge_buffer(verdict: Verdict, seen: Observation, path: str) -> None:
    called, trained = seen.after_call[path], seen.trained[path]
    problem = inequality(trained, called)
    if path in seen.trainables:
        problem = "is among the trainables" + (f", and {problem}" if problem else "")
    if problem:
        verdict.add(path, f"after steps with weight decay, this buffer {problem}", trained, called)
    elif path in seen.tracked:
        verdict.add(path, _KEEPS_GRAPH)


def _is_due_to_change(expected: Expectation, path: str, before: Array) -> bool:
    target = expected.gradients.get(Source(path, is_field=True))
    if target is None or expected.gradients_skipped:
        return False
    step = SGD.rate * (target.values + SGD.weight_decay * before)
    is_visible = np.abs(step) > np.abs(before) / 64
    return bool(np.any(is_visible & (np.abs(target.values) > target.tolerance)))
