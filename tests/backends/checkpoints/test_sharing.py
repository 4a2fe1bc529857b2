"""A shared layer stands under one path in a checkpoint, and under each in a `state_dict`."""

import numpy as np
import pytest
from frameworks import each_backend
from installed import torch

from isolayer.backends import CheckpointError, load, lower, state
from isolayer.layers import Dense, Sequential


def nested():
    inner = Dense(2, 2)
    block = Sequential([inner, inner])
    return Sequential([block, Dense(2, 2), block, inner])


@each_backend
def test_any_path_of_a_shared_layer_will_do(backend):
    wanted = state(lower(nested(), "numpy"))
    moved = {
        path.replace("layers.0.layers.0", "layers.2.layers.1"): x for path, x in wanted.items()
    }
    for given in (moved, moved | wanted):
        model = load(lower(nested(), backend, seed=1), given)
        for path, x in state(model).items():
            np.testing.assert_allclose(x, wanted[path])


def test_different_values_for_one_layer_are_refused():
    model = lower(nested(), "numpy")
    with pytest.raises(CheckpointError, match=r"(?s)different values.*from layers\.3\.bias"):
        load(model, state(model) | {"layers.3.bias": np.ones(2)})


def test_state_and_state_dict_load_into_each_other():
    source, first, second = (lower(nested(), "torch", seed=seed) for seed in range(3))
    load(first, source.state_dict())
    tensors = {f"0.{path}": torch.tensor(x) for path, x in state(source).items()}
    torch.nn.Sequential(second).load_state_dict(tensors)
    assert len(tensors) == 4
    for model in (first, second):
        torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
