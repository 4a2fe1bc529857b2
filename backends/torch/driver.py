"""Differentiates, trains and places PyTorch models for the conformance suite."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from isolayer.backends import driving
from isolayer.backends.models import reach
from isolayer.backends.torch import second_device as stand_in


def prepare() -> None:
    torch.set_float32_matmul_precision("highest")
    if not torch.cuda.is_available():
        stand_in.register()


@contextmanager
def second_device() -> Iterator[tuple[Any, str]]:
    if torch.cuda.is_available():
        yield torch.device("cuda", 0), torch.cuda.get_device_name(0)
    else:
        with stand_in.Active():
            yield stand_in.register(), "a second device, emulated on the CPU"


def device_of(array: Any) -> Any:
    return array.device


def write(model: torch.nn.Module, arrays: Mapping[str, NDArray[Any]]) -> torch.nn.Module:
    for path, array in arrays.items():
        reach(model, path).detach().copy_(torch.from_numpy(array.copy()))
    return model


def differentiate(
    model: torch.nn.Module, call: driving.Invocation, device: Any = None
) -> driving.Outcome:
    def put(array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array.copy()).to(device)

    tensors = {name: put(array) for name, array in call.arrays().items()}
    varied = {name: tensors[name].requires_grad_() for name in call.float_names()}
    model.train(call.training).zero_grad()
    method = model if call.method == "forward" else getattr(model, call.method)
    outputs = driving.as_outputs(method(**{**call.arguments, **tensors}))
    upstream = [None if g is None else put(g) for g in call.upstream]
    loss = driving.weighted_sum(outputs, upstream, torch.sum)
    if isinstance(loss, torch.Tensor) and loss.requires_grad:
        loss.backward()

    def step() -> torch.nn.Module:
        if parameters := list(model.parameters()):
            rate, decay = driving.LEARNING_RATE, driving.WEIGHT_DECAY
            torch.optim.SGD(parameters, lr=rate, weight_decay=decay).step()
        return model

    return driving.Outcome(
        [output.detach().clone() for output in outputs],
        {name: tensor.grad for name, tensor in varied.items()},
        {path: parameter.grad for path, parameter in model.named_parameters()},
        step,
    )
