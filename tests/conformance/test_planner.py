"""What a case costs, which cases a model gets, and what the report says of the others."""

import json
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from faults import with_edits

from isolayer.conformance import Case, planner
from isolayer.conformance.cases.tape import Tape
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.cases.trials import as_layer
from isolayer.conformance.oracle.expectations import expect
from isolayer.conformance.oracle.noise import NoiseLevel
from isolayer.conformance.oracle.rounds import LARGE, SPECIAL, USUAL
from isolayer.conformance.runner import run
from isolayer.conformance.settings import Settings, settings_of
from isolayer.layers import MLP, Conv, Dense, Embedding, Sequential
from isolayer.spec import ops

MODELS = Path(__file__).parents[2] / "benchmarks/checking/models.py"


def plan_of(spec, **options):
    return planner.Plan(TracedSpec(spec), Settings([], **options))


def of_kind(plan, kind):
    return [each for part in plan.rounds() for each in part if each.kind == kind]


def large_shapes(spec, **options):
    cases = [each.draw() for each in of_kind(plan_of(spec, **options), LARGE)]
    return [case.arguments["a"].shape for case in cases]


def limited(condition):
    def function(x):
        ops.require(condition(*x.shape), "no.")
        return x * 2

    return as_layer(function, "batch time")


@pytest.mark.parametrize(
    ("condition", "shapes"),
    [
        (lambda batch, time: time >= 1, [(40009, 2), (2, 1031)]),
        (lambda batch, time: time <= 512, [(40009, 2), (2, 512)]),
        (lambda batch, time: time == 3, [(40009, 3)]),
        (lambda batch, time: time == batch, [(1031, 1031)] * 2),
    ],
)
def test_each_size_grows_as_far_as_its_limits_let_it(condition, shapes):
    assert large_shapes(limited(condition)) == shapes


def test_and_to_a_multiple_or_to_the_end_of_its_domain():
    _, (_, time) = large_shapes(limited(lambda batch, time: time % 7 == 0))
    assert time > 1024 and time % 7 == 0
    domains = {"batch": (1, 8), "time": (1, 100)}
    assert large_shapes(as_layer(ops.sin, "batch time"), domains=domains) == [(2, 100)]


def test_a_primitive_that_may_be_quadratic_stays_small():
    @ops.primitive(shape=lambda x: x, torch="x")
    def ranks(x):
        return (x[:, None] > x).sum(1)

    plan = plan_of(as_layer(ranks, "n"))
    assert [each.draw().arguments["a"].size for each in of_kind(plan, LARGE)] == [4099]
    assert plan.left_out == ["sizes past 4,099 for n in forward, to save memory and time"]


def test_each_integer_spans_its_own_table_and_stays_in_it():
    tables = np.arange(5000.0), np.arange(40.0)
    spec = as_layer(
        lambda a, b: ops.take(tables[0], a) + ops.take(tables[1], b // 10), "int[n]", "int[n]"
    )
    a, b = of_kind(plan_of(spec), SPECIAL)[0].draw().arguments.values()
    assert (a.min(), a.max(), b.min(), b.max()) == (-5000, 4999, -400, 399)


def test_a_large_batch_reads_every_row():
    plan = plan_of(Embedding(1000, 2), domains={"indices": (0, np.inf)})
    assert set(of_kind(plan, LARGE)[0].draw().arguments["indices"]) == set(range(1000))


def test_the_cost_counts_what_the_reference_holds():
    traced = TracedSpec(Sequential([Conv(2, 8, 3, activation="relu"), MLP([8, 16, 4], "tanh")]))
    case = traced.checked(Case({"x": np.ones((5, 9, 7, 2))}))
    tape, cost = Tape(traced, case), traced.cost(case)
    assert cost.entries == sum(
        x.value.size for x in [*tape.sources, *(s.result for s in tape.steps)]
    )
    assert cost.products == 5 * 7 * 5 * (18 * 8 + 8 * 16 + 16 * 4)


def test_the_references_memory_does_not_grow_with_its_runs():
    traced = TracedSpec(MLP([100, 100, 100], "tanh"))
    case = traced.checked(Case({"x": np.ones((8, 100))}))

    def peak(pairs):
        tracemalloc.start()
        try:
            expect(traced, case, level=NoiseLevel(pairs, 1))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8) < 1.2 * peak(1)


def test_a_costly_model_gets_fewer_cases_unless_their_number_is_given():
    traced = TracedSpec(Dense(2000, 2000))
    plan = planner.Plan(traced, Settings([]))
    count = len(of_kind(plan, USUAL))
    assert 2 <= count < 25 and f"all but {count} of the 25 usual cases" in plan.left_out[0]
    assert [each.turn for each in of_kind(plan, USUAL)] == list(range(count))
    assert max(map(len, plan.rounds())) == 1
    assert len(of_kind(planner.Plan(traced, Settings([], scales=False)), USUAL)) == 25
    assert not plan_of(Dense(2, 2)).left_out


def test_rounds_change_no_result_and_the_progress_adds_up(isolayer_workers, monkeypatch):
    def results():
        settings, shares = settings_of(["torch"], examples=5, checks=["gradients", "state"]), []
        report = run("", Dense(2, 2), settings, isolayer_workers, lambda _, x: shares.append(x))
        assert sum(shares) == pytest.approx(1)
        return report

    whole = results()
    monkeypatch.setattr(planner, "_MOST_HELD", 1)
    assert results().results[0] == whole.results[0]
    [what] = json.loads(whole.to_json())["layers"][0]["left_out"]
    assert f"Left out: {what}" in str(whole) and what in whole.to_html()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "fault"),
    [("values", "1.01 * x"), ("gradients", "x + 0.25 * (x - x.detach())")],
)
def test_a_fault_in_one_deep_block_of_a_resnet_is_found(checked, check, fault):
    resnet = runpy.run_path(str(MODELS))["resnet"]

    def maker(program, backend):
        make = with_edits({}, program, backend)
        change = eval(f"lambda module, inputs, x: {fault}")

        def faulty(**options):
            model = make(**options)
            model.get_submodule("body.layers.8.layers.0.body").register_forward_hook(change)
            return model

        return faulty

    report = checked(resnet, ["torch"], checks=[check], maker=maker)
    assert report.failures
    assert all(len(failure.script) < 100_000 for failure in report.failures)
