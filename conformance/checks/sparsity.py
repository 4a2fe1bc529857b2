"""`sparsity`: structural zeros in outputs, gradients and masked weights are exactly 0.

They also follow a mask, or a list of connections, that has changed since the last call.
"""

import numpy as np

from isolayer.conformance.cases.case import Case
from isolayer.conformance.checks.base import EveryCaseCheck
from isolayer.conformance.checks.experiments import Observation
from isolayer.conformance.checks.samples import compare_runs
from isolayer.conformance.checks.verdicts import (
    Verdict,
    ZeroPattern,
    broken_zeros,
    first_of,
    output_name,
)
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.spec.ir import dtypes


class Sparsity(EveryCaseCheck):
    name = "sparsity"
    needs_training = names_op = True

    def judge(self, expected: Expectation) -> Verdict:
        seen, unfinished = self.plain_run(expected)
        if unfinished:
            return unfinished
        verdict = self._exact_zeros(seen, expected)
        if not verdict.problems and self._is_worth_two_runs(expected.case):
            again = self._after_other_structure(expected)
            return again if again.problems else verdict
        return verdict

    def _is_worth_two_runs(self, case: Case) -> bool:
        kinds, cases = {field.dtype for field in self.traced.fields.values()}, self.model.round
        is_shrunk = case not in cases.cases
        return bool(kinds & {dtypes.BOOL, dtypes.INT}) and (is_shrunk or case in cases.sample(1))

    def _after_other_structure(self, expected: Expectation) -> Verdict:
        """At small sizes "auto" would leave out the kernels, which may keep an index."""
        has_kernels = self.model.has_kernels and self.model.kernels != "off"
        how = {"kernels": "require" if has_kernels else "off"}
        fresh = self.model.observe(expected, **how)
        if fresh.error or fresh.refusal:  # which is another check's
            return Verdict.unjudged()
        seen = self.model.observe(expected, rewires=True, **how)
        verdict = compare_runs(seen, fresh, expected)
        return verdict.prefixed("after a call with other masks or int buffers")

    def _exact_zeros(self, seen: Observation, expected: Expectation) -> Verdict:
        verdict, masks = Verdict(patterns=_zero_patterns(seen, expected)), self.traced.masks
        if expected.values_skipped or not (verdict.patterns or masks):
            return Verdict.unjudged(expected.values_skipped if verdict.patterns else None)
        verdict.outputs(seen, expected, broken_zeros)
        if expected.gradients_skipped:
            return verdict
        verdict.gradients(seen, expected, broken_zeros)
        verdict.problems = [
            p._replace(text=f"{p.text}; its mask is {masks[p.field]}") if p.field in masks else p
            for p in verdict.problems
            if p.got is not None
        ]
        given = self.traced.arrays(expected.case)
        for path, mask in masks.items():
            stored, is_masked = seen.trained[path], ~given[mask]
            if np.any(given[path][is_masked]):  # the case itself put other values than 0 there
                continue
            if self.model.is_port and not np.isfinite(stored[~is_masked]).all():
                continue  # training has diverged, and a port may multiply that by its mask
            if problem := first_of(is_masked & (stored != 0), stored, np.zeros(stored.shape)):
                verdict.add(path, f"after training, where {mask} is false, it {problem}", stored)
        return verdict


def _zero_patterns(seen: Observation, expected: Expectation) -> dict[str, ZeroPattern]:
    """The outputs and gradients that have structural zeros, by their names in the report."""
    pairs = enumerate(zip(seen.outputs, expected.outputs, strict=False))
    patterns = {output_name(index, seen): pair for index, pair in pairs}
    for source, target in expected.gradients.items():
        if source in seen.gradients and not expected.gradients_skipped:
            patterns[f"the gradient of {source.name}"] = seen.gradients[source], target
    return {
        name: (got, target)
        for name, (got, target) in patterns.items()
        if target.zeros.any() and got.shape == target.zeros.shape
    }
