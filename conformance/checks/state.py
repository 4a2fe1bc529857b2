"""`state`: the framework's own checkpoints restore every field, and so do `save` and `load`."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from isolayer.backends import CheckpointError, load, save
from isolayer.backends.runtime.models import places
from isolayer.conformance.cases.case import Case
from isolayer.conformance.checks.base import Task
from isolayer.conformance.checks.experiments import EAGER, Experiment, Observer, UnavailableError
from isolayer.conformance.checks.samples import SampledCheck
from isolayer.conformance.checks.verdicts import Verdict
from isolayer.conformance.oracle.expectations import Expectation


class State(SampledCheck):
    name = "state"

    def tasks_for(self, cases: Sequence[Case]) -> Iterator[Task]:
        yield from (Task(self, self.judge_own_format, case) for case in cases)
        if not self.model.is_port:
            other = self.model.partner.backend if self.model.partner else None
            yield from (Task(self, self.judge_safetensors, c, other_backend=other) for c in cases)

    def judge_own_format(self, expected: Expectation) -> Verdict:
        if not (self.traced.fields or self.traced.streams):
            return Verdict.unjudged()
        verdict = self._after_loading(expected, restores=True)
        return verdict.prefixed("after loading the framework's own checkpoint")

    def judge_safetensors(self, expected: Expectation) -> Verdict:
        if not (self.traced.fields or self.traced.streams):
            return Verdict.unjudged()
        with tempfile.TemporaryDirectory(prefix="isolayer-") as folder:
            file = Path(folder, "model.safetensors")
            if (verdict := self._saved_by(self.model.worker, expected, file)).problems:
                return verdict
            writer = self._save_elsewhere(expected, file)
            verdict = self._after_loading(expected, loads=file)
        return verdict.prefixed(f"after loading a checkpoint from {writer}")

    def _after_loading(self, expected: Expectation, **how: bool | Path) -> Verdict:
        seen = self.model.observe(expected, **how, **self.model.baseline(expected).overrides)
        what, given = "this field lacks the saved values: it", self.traced.arrays(expected.case)
        verdict = Verdict().same_fields(what, seen.before, given, self.traced.masks)
        return verdict if verdict.problems else self.beside_baseline(seen, expected)

    def _saved_by(self, worker: Observer, expected: Expectation, file: Path) -> Verdict:
        verdict, experiment = Verdict(), Experiment(expected.case, (), EAGER, "off", saves=file)
        if not verdict.has_failed_to_run(worker.observe(experiment)):
            try:
                found = places(load(self.traced.reference(seed_offset=1), file))
            except CheckpointError as error:
                verdict.add(None, str(error).replace(str(file), "it"))
            else:
                given = {**self.traced.saved_arrays(expected.case), **self.traced.streams}
                saved = {path: found[path].array for path in given}
                verdict.same_fields("it", saved, given, self.traced.masks)
        return verdict.prefixed("in the file that `save` wrote")

    def _save_elsewhere(self, expected: Expectation, file: Path) -> str:
        """Has another backend write the file, or else the reference, and says which."""
        partner = self.model.partner
        with contextlib.suppress(UnavailableError):
            if partner and not self._saved_by(partner.worker, expected, file).problems:
                return partner.backend
        save(load(self.traced.reference(), self.traced.saved_arrays(expected.case)), file)
        return "the reference"
