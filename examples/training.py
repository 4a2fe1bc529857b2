"""What the examples share: Adam on one method of a model, in each framework's own way."""

import argparse
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from isolayer import Layer, lower

BACKENDS = ("torch", "jax", "tensorflow")


class Trainer(ABC):
    """Minimises the mean of `sign * method(*batch)`. `model` may be replaced between steps."""

    def __init__(self, model: Any, method: str, sign: float) -> None:
        self.model, self.method, self.sign = model, method, sign

    @abstractmethod
    def step(self, rate: float, *batch: np.ndarray) -> None: ...

    def evaluate(self, method: str, *arguments: Any) -> np.ndarray:
        return np.asarray(getattr(self.model, method)(*arguments))

    def fit(self, data: tuple[np.ndarray, ...], steps: int, size: int, rate: float) -> None:
        for rows, share in zip(batches(len(data[0]), steps, size), schedule(steps), strict=True):
            self.step(rate * share, *(x[rows] for x in data))


class TorchTrainer(Trainer):
    def __init__(self, model: Any, method: str, sign: float) -> None:
        import torch

        super().__init__(model, method, sign)
        self._optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(self, rate: float, *batch: np.ndarray) -> None:
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.zero_grad()
        (self.sign * getattr(self.model.train(), self.method)(*batch).mean()).backward()
        self._optimizer.step()

    def evaluate(self, method: str, *arguments: Any) -> np.ndarray:
        return getattr(self.model.eval(), method)(*arguments).detach().numpy()


class JaxTrainer(Trainer):
    def __init__(self, model: Any, method: str, sign: float) -> None:
        import jax
        import optax

        super().__init__(model, method, sign)
        adam = optax.scale_by_adam()

        def update(model: Any, moments: Any, rate: float, *batch: Any) -> Any:
            def loss(params: Any) -> Any:
                y, after = model.bind(params).apply(*batch, training=True, method=method)
                return sign * y.mean(), after

            gradients, after = jax.grad(loss, has_aux=True)(model.params())
            steps, moments = adam.update(gradients, moments)
            return after.bind({k: x - rate * steps[k] for k, x in model.params().items()}), moments

        self._moments, self._update = adam.init(model.params()), jax.jit(update)

    def step(self, rate: float, *batch: np.ndarray) -> None:
        self.model, self._moments = self._update(self.model, self._moments, rate, *batch)

    def evaluate(self, method: str, *arguments: Any) -> np.ndarray:
        import jax

        return np.asarray(jax.jit(lambda model: getattr(model, method)(*arguments))(self.model))


class TensorFlowTrainer(Trainer):
    def __init__(self, model: Any, method: str, sign: float) -> None:
        import tensorflow as tf

        super().__init__(model, method, sign)
        optimizer, variables = tf.keras.optimizers.Adam(), model.trainable_variables
        optimizer.build(variables)

        def update(rate: Any, *batch: Any) -> None:
            with tf.GradientTape() as tape:
                loss = sign * tf.reduce_mean(getattr(model, method)(*batch, training=True))
            optimizer.learning_rate.assign(rate)
            optimizer.apply(tape.gradient(loss, variables), variables)

        self._update = tf.function(update, autograph=False)

    def step(self, rate: float, *batch: np.ndarray) -> None:
        self._update(np.array(rate, np.float32), *batch)


def trainer_for(
    spec: Layer, backend: str, method: str = "loss", sign: float = 1, seed: int = 0
) -> Trainer:
    kinds = dict(zip(BACKENDS, (TorchTrainer, JaxTrainer, TensorFlowTrainer), strict=True))
    return kinds[backend](lower(spec, backend, seed=seed), method, sign)


def batches(rows: int, steps: int, size: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    epochs = [rng.permutation(rows) for _ in range(steps * size // rows + 1)]
    return np.concatenate(epochs)[: steps * size].reshape(steps, size)


def schedule(steps: int) -> list[float]:
    """A short rise, then half a cosine down to 0."""
    done = np.arange(1, steps + 1) / steps
    return (np.minimum(20 * done, 1) * (1 + np.cos(np.pi * done)) / 2).tolist()


def options(description: str | None, plot: str | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    if plot:
        parser.add_argument("--plot", type=Path, default=Path(plot), help=f"default: {plot}")
    return parser.parse_args()


def digits() -> tuple[np.ndarray, ...]:
    """Images to train on and to hold out, then the labels of each."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    return train_test_split(images, labels, test_size=0.25, random_state=0, stratify=labels)
