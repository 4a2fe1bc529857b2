import dataclasses

import numpy as np
import pytest

from isolayer import Layer, Trainable, lower, trainable
from isolayer.spec import SpecError


class Ramp(Layer):
    n: int
    steps: Trainable = trainable("n", default=lambda shape: np.arange(shape[0]) / 2)

    def forward(self, x):
        return x + self.steps


def test_a_function_of_the_shape_gives_initial_values_unless_they_are_random():
    assert lower(dataclasses.replace(Ramp(2), n=3), "numpy").steps.tolist() == [0, 0.5, 1]
    with pytest.raises(SpecError, match="random values, which no seed would repeat"):
        Ramp(2, np.random.default_rng().random)
    with pytest.raises(SpecError, match="does not turn a shape into an array"):
        Ramp(2, lambda key, shape: shape)
