"""Reports, and pickles of them that release 0.1 wrote."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from isolayer.conformance import Case, Failure, Port, Report, Result
from isolayer.conformance.reports.results import Tally

# A ReLU's spec checked against torch.nn.Tanh, on the pickled case.
RELEASED = Path(__file__).parents[2] / "fixtures/conformance_v1.pickle"


@pytest.fixture(scope="module")
def released():
    return pickle.loads(RELEASED.read_bytes())


def test_a_released_case_and_port_load(released):
    case, port = released["case"], released["port"]
    assert (type(case), case.seed, case.loss_scale) == (Case, 3, 1)
    assert str(case) == "forward(x=float32[2], training=True)"
    assert port == Port(dict, {"weight": ("kernel", np.transpose)})


def test_a_released_report_loads_and_prints(released):
    report = released["report"]
    result, failure = report.results[0], report.failures[0]
    assert (type(report), type(result), type(failure)) == (Report, Result, Failure)
    assert (result.check, result.status, report.ok) == ("values", "failed", False)
    np.testing.assert_allclose([failure.got, failure.expected], [[np.tanh(-1)], [0]], rtol=1e-6)
    assert "values on torch: the output at [0] is -0.76" in str(report)
    assert json.loads(report.to_json())["layers"][0]["left_out"] == []
    assert "zeros of the output" in report.to_html()


@pytest.mark.parametrize(("judged", "status"), [(1, "too few"), (2, "passed")])
def test_a_quarter_of_each_forms_cases_must_be_judged(judged, status):
    tally = Tally()
    for at in range(8):
        tally.count("evaluation", True, None, 0.5)
        tally.count("training", at < judged, None if at < judged else "undecided", 0.25)
        tally.count(None, False, "undefined", 0)  # an extreme case
    [result] = Report("Model", 0, {"torch": {"values": tally}}).results
    assert (result.status, result.undecided, result.undefined) == (status, 8 - judged, 8)
    assert sorted(result.errors) == [0.25] * judged + [0.5] * 8
