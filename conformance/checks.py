"""The nine checks. Each takes what the reference expects of one case, and gives a verdict."""

import dataclasses
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from isolayer.backends import CheckpointError, driving, load, save
from isolayer.backends.runtime.models import places
from isolayer.conformance.cases import Case
from isolayer.conformance.comparing import (
    Verdict,
    broken_zeros,
    first_of,
    inequality,
    like,
    output_name,
    wrong_shape,
    wrong_type,
)
from isolayer.conformance.differences import STEP
from isolayer.conformance.experiments import Arrays, Experiment, Observation
from isolayer.conformance.oracle import Expectation
from isolayer.conformance.subject import Subject, stored_as
from isolayer.conformance.tape import Source
from isolayer.conformance.worker import UnavailableError, Worker
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import join
from isolayer.spec.passes.kernel_forms import kernel_forms

# A tolerance is for float32, and the reference rounds this much less.
_FLOAT64_SHARE = 2.0**-29
_KEEPS_GRAPH = (
    "after the call, this buffer requires a gradient and so keeps the call's graph: "
    "detach what is stored in it"
)


def _unjudged(doubt: str | None = None) -> Verdict:
    return Verdict(is_judged=False, doubt=doubt)


def _left_to_values() -> Verdict:
    note = "some cases were not judged, because the plain call fails; see values"
    return Verdict(is_judged=False, doubt="did not run", notes=[note])


class Checks:
    """For one subject on one backend. `partner` is the backend whose checkpoints this one loads."""

    def __init__(
        self,
        subject: Subject,
        worker: Worker,
        kernels: str,
        chosen: Collection[str],
        is_port: bool,
        partner: tuple[str, Worker] | None,
    ) -> None:
        self._subject, self._worker, self._kernels, self._chosen = subject, worker, kernels, chosen
        self.is_port, self.partner = is_port, partner
        self.traits = worker.open()
        self.has_kernels = not is_port and bool(kernel_forms(subject.program))
        # Weak, so that what shrinking tried and dropped is freed.
        self._baselines = WeakKeyDictionary[Case, tuple[Observation, dict[str, Any]]]()
        self.suspects: dict[Any, str] = {}  # by case, the check that should explain a fault

    def _manner(self, expected: Expectation) -> str:
        """Of the plain run. What is quickest for small cases is not how users run large ones."""
        return driving.EAGER if self._subject.is_large(expected.case) else self.traits.baseline

    def observe(self, expected: Expectation, **changes: Any) -> Observation:
        usual = Experiment(expected.case, expected.upstream, self._manner(expected), self._kernels)
        return self._worker.observe(
            dataclasses.replace(usual, precision=expected.precision, **changes)
        )

    def baseline(self, expected: Expectation) -> tuple[Observation, dict[str, Any]]:
        """The plain run and its options. A compiler's or a kernel's fault is left to its check."""
        if expected.case not in self._baselines:
            trains = "roles" in self._chosen or "sparsity" in self._chosen
            found: tuple[Observation, dict[str, Any]] = self.observe(expected, trains=trains), {}
            rungs: list[tuple[str, dict[str, Any]]] = []
            if self.has_kernels and self._kernels != "off":
                rungs.append(("kernels", {"kernels": "off"}))
            if self._manner(expected) != driving.EAGER:
                rungs.append(("compiled", {"manner": driving.EAGER}))
            for check, options in rungs if self._is_faulty(found[0], expected) else ():
                # A port that cannot be compiled may still have the right numbers.
                is_left = check in self._chosen or (self.is_port and found[0].error)
                if is_left and not found[0].has_crashed:
                    other = self.observe(expected, trains=trains, **options)
                    if not self._is_faulty(other, expected):
                        found, self.suspects[expected.case] = (other, options), check
                        break
            self._baselines[expected.case] = found
        return self._baselines[expected.case]

    def _is_faulty(self, seen: Observation, expected: Expectation) -> bool:
        if seen.error or seen.refusal or expected.value_doubt:
            return bool(seen.error)
        return bool(Verdict().results(seen, expected).problems)

    def _sound_baseline(self, expected: Expectation) -> Observation | None:
        """None if it did not run, which the check of values reports."""
        seen = self.baseline(expected)[0]
        return None if (seen.error or seen.refusal) and "values" in self._chosen else seen

    def values(self, expected: Expectation) -> Verdict:
        seen, verdict = self.baseline(expected)[0], Verdict()
        if seen.refusal:
            raise UnavailableError(seen.refusal)
        if verdict.has_failed_to_run(seen):
            return verdict
        if expected.value_doubt:
            verdict = _unjudged(expected.value_doubt)
        for name in seen.overwritten:
            verdict.add(name, "the call overwrote this argument, which its caller still holds")
        if expected.value_doubt:
            return verdict.outputs(seen, expected, wrong_type)
        return verdict.outputs(seen, expected, verdict.compare)

    def gradients(self, expected: Expectation) -> Verdict:
        if not expected.gradients:
            return _unjudged()
        if (seen := self._sound_baseline(expected)) is None:
            return _left_to_values()
        if (verdict := Verdict()).has_failed_to_run(seen):
            return verdict
        if verdict.outputs(seen, expected, wrong_shape).problems:  # no upstream gradient fits it
            return verdict
        if expected.gradient_doubt:
            return _unjudged(expected.gradient_doubt)
        verdict.gradients(seen, expected, verdict.compare)
        rounding = sum(
            np.sum(np.abs(g) * target.tolerance) * _FLOAT64_SHARE / STEP
            for g, target in zip(expected.upstream, expected.outputs, strict=True)
            if g is not None
        )
        for source, slope in expected.slopes.items() if not verdict.problems else ():
            if slope and source in seen.gradients:
                got = np.sum(seen.gradients[source].astype(float) * slope.direction)
                tolerance = np.sum(expected.gradients[source].tolerance * np.abs(slope.direction))
                if abs(got - slope.value) > tolerance + 8 * slope.doubt + rounding:
                    verdict.add(
                        source.name,
                        f"in a drawn direction its gradient has the slope {got:.7g}, and finite "
                        f"differences of the reference give {slope.value:.7g}",
                    )
        return verdict

    def agreement(self, expected: Expectation, other: "Checks", name: str, check: str) -> Verdict:
        """Two backends that each pass may be twice the tolerance apart. The further one fails."""
        verdict, own, theirs = (
            _unjudged(),
            getattr(self, check)(expected),
            getattr(other, check)(expected),
        )
        if own.is_judged and theirs.is_judged and theirs.error <= own.error:
            compare = verdict.outputs if check == "values" else verdict.gradients
            compare(
                self.baseline(expected)[0],
                like(other.baseline(expected)[0], expected),
                verdict.compare,
            )
        return verdict.prefixed(f"compared with {name}")

    def roles(self, expected: Expectation) -> Verdict:
        if not (self._subject.fields or self.is_port):  # a port may have trainables of its own
            return _unjudged()
        if (seen := self._sound_baseline(expected)) is None:
            return _left_to_values()
        doubt = expected.value_doubt if expected.buffers else None
        if (verdict := Verdict(not doubt, doubt)).has_failed_to_run(seen):
            return verdict
        given = self._subject.arrays(expected.case)
        self._same_fields(verdict, "its initial value", seen.before, given, ignores_masked=False)
        for name in seen.extra_trainables:
            verdict.add(name, "the optimiser gets this trainable, which the spec does not have")
        for path, field in self._subject.fields.items():
            called, trained = seen.after_call[path], seen.trained[path]
            if field.role == "buffer":
                problem = inequality(trained, called)
                if path in seen.trainables:
                    problem = "is among the trainables" + (f", and {problem}" if problem else "")
                verdict.add(
                    path,
                    problem and f"after steps with weight decay, this buffer {problem}",
                    trained,
                    called,
                )
                if path in seen.tracked and not problem:
                    verdict.add(path, _KEEPS_GRAPH)
            elif path not in seen.trainables:
                verdict.add(path, "this trainable is not among those that an optimiser gets")
            elif problem := inequality(called, given[path], given.get(field.mask or "", True)):
                verdict.add(
                    path, f"the call changed this trainable, which {problem}", called, given[path]
                )
            elif _is_due_to_change(expected, path, given[path]) and not inequality(trained, called):
                verdict.add(path, "the optimiser did not change this trainable")
        return verdict if expected.value_doubt else verdict.buffers(seen.after_call, expected)

    def sparsity(self, expected: Expectation) -> Verdict:
        if (seen := self._sound_baseline(expected)) is None:
            return _left_to_values()
        if (verdict := Verdict()).has_failed_to_run(seen):
            return verdict
        count = len(expected.outputs)
        pairs = zip(seen.outputs, expected.outputs, strict=False)
        patterns = {output_name(index, count): pair for index, pair in enumerate(pairs)}
        for source, target in expected.gradients.items() if not expected.gradient_doubt else ():
            if source in seen.gradients:
                patterns[f"the gradient of {source.name}"] = seen.gradients[source], target
        verdict.patterns = {
            name: (got, target)
            for name, (got, target) in patterns.items()
            if target.zeros.any() and got.shape == target.zeros.shape
        }
        masks = {path: field.mask for path, field in self._subject.fields.items() if field.mask}
        if expected.value_doubt or not (verdict.patterns or masks):
            return _unjudged(expected.value_doubt if verdict.patterns else None)
        verdict.outputs(seen, expected, broken_zeros)
        if expected.gradient_doubt:
            return verdict
        verdict.gradients(seen, expected, broken_zeros)
        verdict.problems = [
            p._replace(text=f"{p.text}; its mask is {masks[p.field]}") if p.field in masks else p
            for p in verdict.problems
            if p.got is not None
        ]
        given = self._subject.arrays(expected.case)
        for path, mask in masks.items():
            if not np.any(given[path][~given[mask]]):
                stored = seen.trained[path]
                problem = first_of(~given[mask] & (stored != 0), stored, np.zeros(stored.shape))
                verdict.add(
                    path, problem and f"after training, where {mask} is false, it {problem}", stored
                )
        return verdict

    def without_baseline(self, expected: Expectation) -> Verdict:
        """For a check that builds on a plain run which failed."""
        return _left_to_values() if "values" in self._chosen else self.values(expected)

    def _beside_baseline(self, seen: Observation, expected: Expectation) -> Verdict:
        """A fault that the plain run has too belongs to another check."""
        verdict, usual = Verdict(), self.baseline(expected)[0]
        if usual.error or usual.refusal:
            return self.without_baseline(expected)
        if verdict.has_failed_to_run(seen):
            return verdict
        if expected.value_doubt:
            return _unjudged(expected.value_doubt)
        return verdict.results(seen, like(usual, expected))

    def placement(self, expected: Expectation) -> Verdict:
        # The second device may have no kernel.
        options = {"kernels": "auto", "manner": self._manner(expected)}
        options |= self.baseline(expected)[1]
        seen = self.observe(expected, moves=True, **options)
        verdict = Verdict() if seen.misplaced else self._beside_baseline(seen, expected)
        for field, problem in seen.misplaced:
            verdict.add(field, problem)
        verdict.notes += [seen.device] if seen.device else []
        return verdict

    def dtype(
        self, expected: Expectation, are_numbers_sound: bool, options: Mapping[str, Any]
    ) -> Verdict:
        """Numbers that are wrong in float32 already are not judged again."""
        seen = self.observe(expected, **options)
        verdict = Verdict(not expected.value_doubt, expected.value_doubt)
        if verdict.has_failed_to_run(seen):
            return verdict.prefixed(f"cast to {expected.precision}")
        program = self._subject.program
        accumulators = {join(program.paths[layer], name) for layer, name in program.accumulators}
        for path, field in self._subject.fields.items():
            is_wide = path in accumulators and not self.is_port
            wanted = stored_as(dtypes.WIDE if is_wide else field.dtype, expected.precision)
            for stored in (seen.before[path], seen.after_call[path]):
                if dtypes.is_float(field.dtype) and stored.dtype != wanted:
                    verdict.add(path, f"it has dtype {stored.dtype}, should have {wanted}")
        self._same_fields(verdict, "it", seen.before, self._subject.arrays(expected.case))
        if not are_numbers_sound:
            verdict.notes.append("only dtypes were judged, because numbers are wrong in float32")
        elif not expected.value_doubt:
            verdict.results(seen, expected)
        verdict.outputs(seen, expected, wrong_type).gradients(seen, expected, wrong_type)
        return verdict.prefixed(f"cast to {expected.precision}")

    def _same_fields(
        self,
        verdict: Verdict,
        what: str,
        got: Arrays,
        given: Mapping[str, Any],
        ignores_masked: bool = True,
    ) -> None:
        for path, array in got.items():
            mask = getattr(self._subject.fields.get(path), "mask", None)
            problem = inequality(
                array, given[path], given[mask] if mask and ignores_masked else True
            )
            verdict.add(path, problem and f"{what} {problem}", array, given[path])

    def state(self, expected: Expectation, is_own_format: bool) -> Verdict:
        if not (self._subject.fields or self._subject.streams):
            return _unjudged()
        options, given = self.baseline(expected)[1], self._subject.arrays(expected.case)
        if is_own_format:
            what, seen = (
                "the framework's own checkpoint",
                self.observe(expected, restores=True, **options),
            )
        else:
            with tempfile.TemporaryDirectory(prefix="isolayer-") as folder:
                file = Path(folder, "model.safetensors")
                if (saving := self._saved_by(self._worker, expected, file)).problems:
                    return saving
                what = f"a checkpoint from {self._other_checkpoint(expected, file)}"
                seen = self.observe(expected, loads=file, **options)
        verdict = Verdict()
        self._same_fields(verdict, "this field lacks the saved values: it", seen.before, given)
        verdict = verdict if verdict.problems else self._beside_baseline(seen, expected)
        return verdict.prefixed(f"after loading {what}")

    def _saved_by(self, worker: Worker, expected: Expectation, file: Path) -> Verdict:
        verdict = Verdict()
        experiment = Experiment(expected.case, (), driving.EAGER, "off", saves=file)
        if not verdict.has_failed_to_run(worker.observe(experiment)):
            try:
                found = places(load(self._subject.reference(seed_offset=1), file))
            except CheckpointError as error:
                verdict.add(None, str(error).replace(str(file), "it"))
            else:
                given = {**self._subject.arrays(expected.case), **self._subject.streams}
                self._same_fields(verdict, "it", {path: found[path].array for path in given}, given)
        return verdict.prefixed("in the file that `save` wrote")

    def _other_checkpoint(self, expected: Expectation, file: Path) -> str:
        try:
            if self.partner and not self._saved_by(self.partner[1], expected, file).problems:
                return self.partner[0]
        except UnavailableError:
            pass
        save(load(self._subject.reference(), self._subject.arrays(expected.case)), file)
        return "the reference"

    def compiled(self, expected: Expectation, compiler: str, infers: bool = False) -> Verdict:
        """If it `infers`, no gradient is taken, and a compiler may fuse what one would need."""
        # A CPU kernel is beyond TensorFlow's XLA.
        options = {"kernels": "auto"} | self.baseline(expected)[1]
        usual = self.baseline(expected)[0]
        is_eager = options.get("manner", self._manner(expected)) == driving.EAGER
        eager = usual if is_eager else self.observe(expected, **options | {"manner": driving.EAGER})
        if usual.error or usual.refusal:
            return self.without_baseline(expected)
        if (verdict := Verdict()).has_failed_to_run(eager):
            return verdict.prefixed("in eager mode")
        if infers:
            upstream = [None] * len(expected.upstream)
            expected = dataclasses.replace(expected, upstream=upstream, gradients={})
        seen = self.observe(expected, warms_up=True, **options | {"manner": compiler})
        if not verdict.has_failed_to_run(seen):
            if expected.value_doubt:
                return _unjudged(expected.value_doubt)
            verdict.results(seen, like(eager, expected))
        manner = compiler + " with no gradient" * infers
        return verdict.prefixed(f"under {manner}, compared with eager mode")

    def kernels(self, expected: Expectation, mode: str, moves: bool) -> Verdict:
        seen, verdict = self.observe(expected, kernels=mode, moves=moves), Verdict()
        if seen.is_machine_unfit:
            raise UnavailableError(seen.refusal)
        if (plain := self.observe(expected, kernels="off")).error:
            return self._beside_baseline(plain, expected)
        if not verdict.has_failed_to_run(seen):
            if expected.value_doubt:
                return _unjudged(expected.value_doubt)
            verdict.results(seen, like(plain, expected))
            verdict.outputs(seen, like(plain, expected), broken_zeros)
        return verdict.prefixed(f'with kernels="{mode}", compared with the plain form')

    def first_use(self, expected: Expectation) -> Verdict:
        """Each dtype has kernels of its own, and under "auto" the plain form hides a broken one."""
        seen, verdict = self.observe(expected, kernels="require"), _unjudged()
        verdict.has_crashed = seen.has_crashed
        if seen.has_broken_kernel or seen.has_crashed:
            verdict.add(None, seen.error)
        return verdict.prefixed(f"cast to {expected.precision}")


def _is_due_to_change(expected: Expectation, path: str, before: Any) -> bool:
    target = expected.gradients.get(Source(path, is_field=True))
    if target is None or expected.gradient_doubt:
        return False
    step = driving.LEARNING_RATE * (target.values + driving.WEIGHT_DECAY * before)
    return bool(
        np.any((np.abs(target.values) > target.tolerance) & (np.abs(step) > np.abs(before) / 64))
    )
