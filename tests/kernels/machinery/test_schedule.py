import numpy as np
import pytest
import triton
import triton.language as tl
from installed import torch
from launches import scheduled

from isolayer.kernels import Launch, Layout
from isolayer.kernels.machinery.bound import LaunchError

X, GIVEN = np.ones(8, "float32"), {"n": 8, "BLOCK": 8}


@triton.jit
def copy(source, target, n, BLOCK: tl.constexpr):
    pass


def tuned(**options):
    return triton.autotune([triton.Config({"BLOCK": n}) for n in (8, 16, 32)], ["n"], **options)(
        copy
    )


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda x, y: Launch(copy, 1, {"n": 8}), "gets 2 arrays, but source, target, BLOCK are"),
        (lambda x, y: Launch(copy, 1, {"n": 8}, arrays=[x, y, x]), "gets 3 arrays"),
        (lambda x, y: Launch(copy, 1, GIVEN, arrays=[x, y, x]), "gets 3 arrays"),
        (lambda x, y: Launch(copy, 1, GIVEN | {"N": 1}), "no parameter 'N'. Its own are: source"),
        (lambda x, y: Launch(copy, 1, {"BLOCK": 8}, arrays=[x, y, 8]), "8 is no array"),
        (lambda x, y: Launch(copy, 1, GIVEN | {"source": x}), "source is an array"),
        (lambda x, y: Launch(copy, (1, 65_536), GIVEN), "axis 1 takes 1 to 65,535"),
        (lambda x, y: Launch(copy, (0,), GIVEN), "axis 0 takes 1 to"),
        (lambda x, y: Launch(copy, (x.size / 8,), GIVEN), "whole numbers"),
        (lambda x, y: Launch(copy, lambda given: given["M"], GIVEN), "KeyError: 'M'"),
        (lambda x, y: Launch(copy, 1, GIVEN, zeroed=[x]), "x is an input"),
        (lambda x, y: Launch(copy, 1, GIVEN, arrays=[Layout(8, "int32"), y]), "Write one as"),
        (lambda x, y: Launch(print, 1), "no Triton function"),
        (lambda x, y: Launch(tuned(), 1, GIVEN), "its decorators choose BLOCK"),
        (lambda x, y: Launch(tuned(pre_hook=print), 1, {"n": 8}), "Use `zeroed`"),
        (lambda x, y: x.numel(), "no attribute 'numel'"),
    ],
)
def test_a_wrong_launch_is_an_error_at_its_line(launch, message):
    line = launch.__code__.co_firstlineno
    with pytest.raises(LaunchError, match=f"{message}.*test_schedule.py:{line}"):
        scheduled(launch, X)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda x, y: None, "returns None. Return a Launch"),
        (lambda x, y: Launch(copy, 1, GIVEN, arrays=[x, x]), "no launch gets the result"),
    ],
)
def test_a_part_that_fills_nothing(launch, message):
    with pytest.raises(LaunchError, match=message):
        scheduled(launch, X)


def test_an_autotuner_prunes_its_configurations_and_zeroes_what_it_would_reset():
    def prune(configs, named, **keywords):
        return [each for each in configs if each.kwargs["BLOCK"] > named["n"]]

    function = tuned(reset_to_zero=["target"], prune_configs_by={"early_config_prune": prune})
    [steps] = scheduled(lambda x, y: Launch(function, 1, {"n": np.int64(8)}), X).choices
    assert [(step.constants["BLOCK"], step.zeroed) for step in steps] == [(16, {1}), (32, {1})]
    assert steps[0].scalar_types() == {"n": "i32"}


@triton.jit
def staged(source, target, num_stages: tl.constexpr):
    pass


@pytest.mark.parametrize(
    "launch",
    [
        lambda x, y: Launch(staged, 1, {"num_stages": 2}),
        lambda x, y: Launch(staged, 1, num_stages=2),
        lambda x, y: Launch(triton.autotune([triton.Config({}, num_stages=2)], [])(staged), 1),
    ],
)
def test_an_option_of_the_compiler_may_be_a_parameter_too(launch, monkeypatch):
    x = torch.tensor(X)
    from isolayer.backends.torch.bridge import _launch_on_gpu

    launched = []
    monkeypatch.setattr(staged, "run", lambda **given: launched.append(given["num_stages"]))
    _launch_on_gpu(schedule := scheduled(launch, X), [x])
    assert (launched, schedule.steps[0].settings["num_stages"]) == ([2], 2)
