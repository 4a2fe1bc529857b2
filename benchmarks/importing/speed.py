"""An imported model beside its original: a training step on PyTorch, and the losses on JAX."""

import copy
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import transformers

from isolayer import Layer, lower
from isolayer.cli.bench.timing import milliseconds, with_spread
from isolayer.importers import Importer

RATE, STEPS, ROUNDS, MOST, LIMIT = 1e-5, 10, 11, 1.1, 1e-3
CASES: dict[str, tuple[str, str, Callable[[], torch.Tensor]]] = {
    "microsoft/resnet-50": (
        "ResNetForImageClassification",
        "logits",
        lambda: torch.randn(4, 3, 128, 128),
    ),
    "google-bert/bert-base-uncased": (
        "BertModel",
        "last_hidden_state",
        lambda: torch.randint(999, (4, 64)),
    ),
}


def loss_of(y: Any, log_softmax: Callable[..., Any]) -> Any:
    """The cross-entropy where the class of each row is its number."""
    return -log_softmax(y.reshape(len(y), -1), -1).diagonal().mean()


def step_of(
    model: torch.nn.Module, x: torch.Tensor, result: str, rate: float = RATE
) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.train().parameters(), rate)

    def step() -> float:
        optimizer.zero_grad()
        (loss := loss_of(model(x)[result], torch.log_softmax)).backward()
        optimizer.step()
        return loss.item()

    return step


def losses_on_jax(spec: Layer, x: np.ndarray, result: str, rate: float) -> list[float]:
    def loss(params: Any, model: Any) -> Any:
        outputs, model = model.bind(params).apply(x, training=True)
        return loss_of(outputs[result], jax.nn.log_softmax), model

    @jax.jit
    def step(model: Any) -> Any:
        params = model.params()
        (value, model), slopes = jax.value_and_grad(loss, has_aux=True)(params, model)
        return value, model.bind({path: x - rate * slopes[path] for path, x in params.items()})

    model, losses = lower(spec, "jax", dtype=x.dtype.name), []
    for _ in range(STEPS):
        value, model = step(model)
        losses.append(float(value))
    return losses


def follows_on_jax(name: str, module: Any, spec: Layer, x: torch.Tensor, rate: float) -> bool:
    """In the dtype of `x`."""
    step = step_of(copy.deepcopy(module).to(x.dtype), x, "logits", rate)
    theirs = [step() for _ in range(STEPS)]
    with jax.enable_x64(x.dtype == torch.float64):
        gap = np.abs(np.divide(losses_on_jax(spec, x.numpy(), "logits", rate), theirs) - 1).max()
    print(f"{name}: from {theirs[0]:.3f} to {theirs[-1]:.3f}, JAX's losses differ by {gap:.0e}")
    return bool(gap <= LIMIT)


def small_resnet_follows() -> bool:
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2], num_labels=10
    )
    module, x = transformers.ResNetForImageClassification(config), torch.randn(8, 3, 32, 32)
    return follows_on_jax("a small ResNet", module, Importer().run(module, (x,), {}).spec, x, 0.01)


def meets_targets(name: str) -> bool:
    torch.manual_seed(0)
    kind, result, make_input = CASES[name]
    module, x, follows = getattr(transformers, kind).from_pretrained(name), make_input(), True
    spec = Importer().run(module, (x[:2, ..., :64],), {}).spec
    if kind.startswith("ResNet"):  # which draws nothing
        # In float32, or at a higher rate, rounding alone takes the original off its own course.
        follows = follows_on_jax(name, module, spec, x.double(), RATE)
    models = {"ours": lower(spec, "torch"), "theirs": module}
    times = milliseconds({key: step_of(each, x, result) for key, each in models.items()}, ROUNDS)
    ratios = [*np.divide(times["ours"], times["theirs"])]
    print(f"{name}: {with_spread(ratios, 2)} of {statistics.median(times['theirs']):.0f} ms")
    return statistics.median(ratios) <= MOST and follows


if __name__ == "__main__":
    sys.exit(not all([small_resnet_follows(), *map(meets_targets, CASES)]))
