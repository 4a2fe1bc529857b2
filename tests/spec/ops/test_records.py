"""Every op record is tested from its own trials, with nothing to add here."""

import numpy as np
import pytest

from isolayer.backends import lower
from isolayer.backends.registry import generated_backends
from isolayer.conformance.cases import Case
from isolayer.conformance.running import check_all
from isolayer.conformance.shapes import admissible
from isolayer.conformance.tape import Tape
from isolayer.conformance.trials import as_layer
from isolayer.spec import dtypes, ops
from isolayer.spec.graph import Apply, Fused
from isolayer.spec.ops.fusing import FUSED_OPS
from isolayer.spec.ops.record import OPS
from isolayer.spec.streams import STREAM, first_position
from isolayer.spec.tracer import trace

RECORDS = [*OPS.values(), *FUSED_OPS.values()]
# Several records may share a trial.
_NAMES = {id(t): (f"{op.name}-{i}", t) for op in RECORDS[::-1] for i, t in enumerate(op.trials)}
TRIALS = {name: as_layer(trial.call, *trial.shapes) for name, trial in _NAMES.values()}


@pytest.fixture(scope="module", params=[3, pytest.param(30, marks=pytest.mark.slow)])
def reports(request):
    return dict(zip(TRIALS, check_all(TRIALS, None, 0, request.param, "auto"), strict=True))


@pytest.mark.parametrize("name", TRIALS)
def test_every_backend_agrees_with_the_reference(reports, name):
    assert reports[name].ok, str(reports[name])


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_record_is_complete(op):
    assert len(op.pullbacks) == len(op.operands)
    assert op.plain or set(op.spellings) == {backend.name for backend in generated_backends()}


@pytest.mark.parametrize("op", RECORDS, ids=lambda op: op.name)
def test_a_records_trials_use_it(op):
    programs = [trace(as_layer(trial.call, *trial.shapes)) for trial in op.trials]
    nodes = [node for program in programs for node in program.nodes(program.root)]
    assert op in {node.op for node in nodes if isinstance(node, Apply | Fused)}


@pytest.mark.parametrize("name", TRIALS)
def test_pullbacks_match_finite_differences(name):
    spec, rng = TRIALS[name], np.random.default_rng(0)
    method = trace(spec).methods[spec]["forward"]
    for shapes in admissible(method, next(iter(method.graphs)), seed=0):
        arguments = {}
        for parameter in method.parameters:
            x = rng.uniform(0.3, 2, shapes[parameter.name]) * rng.choice(
                [-1, 1], shapes[parameter.name]
            )
            kind = parameter.pattern.dtype
            arguments[parameter.name] = np.asarray(
                x > 0 if kind == "bool" else x, dtypes.as_numpy_dtype(kind)
            )
        tape = Tape(spec, _case(arguments), None)
        upstream = [
            rng.normal(size=y.shape) if dtypes.is_float(y.dtype) else None for y in tape.outputs
        ]
        gradients = tape.gradients(upstream)
        for argument, tensor in tape.inputs.items():
            if dtypes.is_float(tensor.dtype) and all(np.size(x) for x in arguments.values()):
                direction = rng.normal(size=tensor.shape)
                slope = np.sum(gradients.get(tensor.key, 0) * direction)
                losses = [
                    _loss(
                        tape,
                        spec,
                        {**arguments, argument: np.asarray(arguments[argument] + h * direction)},
                        upstream,
                    )
                    for h in (1e-6, -1e-6)
                ]
                np.testing.assert_allclose(
                    slope, (losses[0] - losses[1]) / 2e-6, rtol=1e-5, atol=1e-5
                )


def _case(arguments):
    return Case("forward", False, arguments, {}, True, 0, {STREAM: first_position(0, "")})


def _loss(unmoved, spec, arguments, upstream):
    """Holds fixed what has no gradient by definition, and leaves out rounding to a named float."""
    first = iter(unmoved.steps)

    class Held(Tape):
        def apply(self, op, operands, attributes, result):
            tensor = super().apply(op, operands, attributes, result)
            if dtypes.is_float(result.dtype):
                before = next(first).result.value
                if not any(op.pullbacks):
                    tensor.value = before
                elif op.name == "astype":
                    tensor.value = np.asarray(operands[0].value, float)
            return tensor

    outputs = Held(spec, _case(arguments), None).outputs
    pairs = zip(outputs, upstream, strict=True)
    return sum(np.nansum(y.value * g) for y, g in pairs if g is not None)


def test_the_public_functions_are_those_listed():
    functions = {name for name, member in vars(ops).items() if callable(member)}
    assert functions == set(ops.__all__) - {"random"}


def test_an_op_outside_a_model_says_how_to_make_one():
    with pytest.raises(Exception, match="lower"):
        ops.relu(np.ones(3))
    assert lower(as_layer(ops.relu, "n"), "numpy")([-1, 2]).tolist() == [0, 2]
