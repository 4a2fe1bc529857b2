"""The models written by hand with torch.nn, and a step for any module."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.training.specs import CLASSES, HEADS, RATE, WIDTH

MODES = ["eager", "compiled"]


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.first_norm(x)
        parts = [
            part(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.query, self.key, self.value)
        ]
        heads = functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.output(heads.transpose(1, 2).flatten(2))
        return self.head((x + self.mlp(x)).mean(1))


class Cnn(nn.Module):
    """Channels-last in memory, which is the faster layout on a CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        ).to(memory_format=torch.channels_last)
        self.head = nn.Linear(7 * 7 * 32, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(x.movedim(-1, 1)).movedim(1, -1).flatten(1))


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, CLASSES)
    )


def by_hand(name: str, trainables: list[np.ndarray]) -> nn.Module:
    model = {"MLP": mlp, "CNN": Cnn, "transformer": Transformer}[name]()
    for parameter, array in zip(model.parameters(), trainables, strict=True):
        axes = (3, 2, 0, 1) if array.ndim == 4 else None
        parameter.detach().copy_(torch.from_numpy(array.transpose(axes)))
    return model


def step_of(
    contender: str, model: Any, mode: str, x: np.ndarray, labels: np.ndarray
) -> Callable[[], float]:
    inputs, targets = torch.from_numpy(x), torch.from_numpy(labels)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    options = {"training": True} if contender == "keras" else {}
    if mode == "compiled":
        model = torch.compile(model, fullgraph=contender != "keras", dynamic=False)

    def step() -> float:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs, **options), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
