"""`sparsity`: structural zeros in outputs, gradients and masked weights are exactly 0."""

import numpy as np

from isolayer.conformance.checks.base import EveryCaseCheck
from isolayer.conformance.checks.experiments import Observation
from isolayer.conformance.checks.verdicts import (
    Verdict,
    ZeroPattern,
    broken_zeros,
    first_of,
    output_name,
)
from isolayer.conformance.oracle.expectations import Expectation


class Sparsity(EveryCaseCheck):
    name = "sparsity"
    needs_training = names_op = True

    def judge(self, expected: Expectation) -> Verdict:
        seen, unfinished = self.plain_run(expected)
        if unfinished:
            return unfinished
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
            if problem := first_of(is_masked & (stored != 0), stored, np.zeros(stored.shape)):
                verdict.add(path, f"after training, where {mask} is false, it {problem}", stored)
        return verdict


def _zero_patterns(seen: Observation, expected: Expectation) -> dict[str, ZeroPattern]:
    """The outputs and gradients that have structural zeros, by their names in the report."""
    pairs = enumerate(zip(seen.outputs, expected.outputs, strict=False))
    patterns = {output_name(index, len(expected.outputs)): pair for index, pair in pairs}
    for source, target in expected.gradients.items():
        if source in seen.gradients and not expected.gradients_skipped:
            patterns[f"the gradient of {source.name}"] = seen.gradients[source], target
    return {
        name: (got, target)
        for name, (got, target) in patterns.items()
        if target.zeros.any() and got.shape == target.zeros.shape
    }
