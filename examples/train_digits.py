"""Trains the generated classifier in each framework's own way, and compares the three.

Run `isolayer build examples/models.py` first; `make demo` does both.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

EPOCHS = 40
BATCH_SIZE = 32
LEARNING_RATE = 0.5
MASKED_LAYERS = (0, 2)


class Trainer(NamedTuple):
    step: Callable[[np.ndarray, np.ndarray], float]  # trains on a batch, and gives its loss
    predict: Callable[[np.ndarray], np.ndarray]
    stored: Callable[[int, str], np.ndarray]  # a copy of a layer's field, read directly


def torch_trainer() -> Trainer:
    import torch
    from models_torch import Classifier

    model = Classifier(seed=0, kernels="require")
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)

    def step(x: np.ndarray, labels: np.ndarray) -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model.train()(x), torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        return loss.item()

    return Trainer(
        step,
        lambda x: model.eval()(x).detach().numpy(),
        lambda layer, field: getattr(model.layers[layer], field).detach().numpy().copy(),
    )


def jax_trainer() -> Trainer:
    import jax
    import optax
    from models_jax import Classifier

    model = Classifier(seed=0, kernels="require")
    optimizer = optax.sgd(LEARNING_RATE)
    optimizer_state = optimizer.init(model.params())

    @jax.jit
    def update(model: Any, optimizer_state: Any, x: jax.Array, labels: jax.Array) -> Any:
        def loss_of(params: Any) -> Any:
            logits, after = model.bind(params).apply(x, training=True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), after

        params = model.params()
        (loss, after), gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return after.bind(optax.apply_updates(params, updates)), optimizer_state, loss

    def step(x: np.ndarray, labels: np.ndarray) -> float:
        nonlocal model, optimizer_state
        model, optimizer_state, loss = update(model, optimizer_state, x, labels)
        return float(loss)

    return Trainer(
        step,
        lambda x: np.asarray(model(x)),
        lambda layer, field: np.array(getattr(model.layers[layer], field)),
    )


def tensorflow_trainer() -> Trainer:
    import tensorflow as tf
    from models_tensorflow import Classifier

    model = Classifier(seed=0, kernels="require")
    optimizer = tf.keras.optimizers.SGD(LEARNING_RATE)

    @tf.function
    def update(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    return Trainer(
        lambda x, labels: float(update(x, labels)),
        lambda x: model(x).numpy(),
        lambda layer, field: getattr(model.layers[layer], field).numpy(),
    )


@dataclass
class Result:
    losses: list[float]
    accuracy: float
    seconds: float
    masked_share: float
    masks_unchanged: bool
    largest_masked_weight: float


def train(name: str, make_trainer: Callable[[], Trainer]) -> Result:
    started = time.perf_counter()
    images, labels = load_digits(return_X_y=True)
    x, held_out, labels, answers = train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.25, random_state=0, stratify=labels
    )
    shuffle, usable = np.random.default_rng(0), len(x) // BATCH_SIZE * BATCH_SIZE
    orders = [shuffle.permutation(len(x))[:usable] for _ in range(EPOCHS)]
    batches = np.concatenate(orders).reshape(-1, BATCH_SIZE)
    trainer = make_trainer()

    def masked_layers(field: str) -> np.ndarray:
        return np.concatenate([trainer.stored(layer, field).ravel() for layer in MASKED_LAYERS])

    mask = masked_layers("mask")
    losses = [trainer.step(x[batch], labels[batch]) for batch in track(batches, f"{name:<10}")]
    return Result(
        losses,
        accuracy=float(np.mean(trainer.predict(held_out).argmax(-1) == answers)),
        seconds=time.perf_counter() - started,
        masked_share=float(np.mean(~mask)),
        masks_unchanged=np.array_equal(mask, masked_layers("mask")),
        largest_masked_weight=float(np.abs(masked_layers("weight")[~mask]).max()),
    )


def main() -> int:
    trainers = {"PyTorch": torch_trainer, "JAX": jax_trainer, "TensorFlow": tensorflow_trainer}
    results = [train(name, make_trainer) for name, make_trainer in trainers.items()]
    rows: dict[str, Callable[[Result], str]] = {
        "held-out accuracy": lambda result: f"{result.accuracy:.1%}",
        "loss at step 1": lambda result: f"{result.losses[0]:.6f}",
        "loss at step 10": lambda result: f"{result.losses[9]:.6f}",
        "mask entries that are false": lambda result: f"{result.masked_share:.1%}",
        "masks unchanged": lambda result: "yes" if result.masks_unchanged else "NO",
        "largest masked weight": lambda result: f"{result.largest_masked_weight:g}",
        "seconds, with imports": lambda result: f"{result.seconds:.1f}",
    }
    table = Table("digits", *trainers, box=box.SIMPLE_HEAD)
    for title, cell in rows.items():
        table.add_row(title, *map(cell, results))
    gap = np.ptp([result.losses[:10] for result in results], axis=0).max()
    Console().print(table, f"The first 10 losses differ by at most {gap:.1e}.\n")
    is_sound = all(
        result.accuracy >= 0.95 and result.masks_unchanged and result.largest_masked_weight == 0
        for result in results
    )
    return 0 if is_sound and gap <= 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
