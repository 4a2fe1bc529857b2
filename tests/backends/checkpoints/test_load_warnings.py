import warnings

import numpy as np
import pytest
from frameworks import each_backend
from installed import torch

from isolayer.backends import ModelWarning, load, lower, prune, state
from isolayer.layers import Dense, MaskedDense
from isolayer.spec import init

SPEC = MaskedDense(2, 1, [[True], [False]])
CODES = np.array([[127], [-3]], np.int8)


@each_backend
def test_a_weight_that_loses_values_to_the_old_mask(backend):
    model = lower(SPEC, backend)
    with pytest.warns(ModelWarning, match="weight is loaded without its mask") as caught:
        load(model, {"weight": [[1.0], [2.0]]}, strict=False)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        load(model, {"weight": [[1.0], [0.0]]}, strict=False)
        load(model, {"weight": [[1.0], [2.0]], "mask": [[True], [False]]}, strict=False)


@each_backend
def test_quantised_codes(backend):
    model = lower(Dense(2, 1), backend)
    with pytest.warns(ModelWarning, match="weight holds int8"):
        load(model, {"weight": CODES}, strict=False)
    with warnings.catch_warnings(action="error"):
        model = load(model, {"weight": CODES}, False, {"weight": ("weight", lambda x: x / 2)})
    assert state(model)["weight"].tolist() == [[63.5], [-1.5]]


def test_load_state_dict_warns_alike():
    with pytest.warns(ModelWarning, match="without its mask"):
        lower(SPEC, "torch").load_state_dict({"weight": torch.ones(2, 1)}, strict=False)
    with pytest.warns(ModelWarning, match="holds int8"):
        lower(Dense(2, 1), "torch").load_state_dict({"weight": torch.tensor(CODES)}, strict=False)


def test_momentum_leaves_no_pruned_weight_in_a_state_dict():
    model = lower(MaskedDense(4, 4, init.ones), "torch")
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(2):
        optimizer.zero_grad()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        if not step:
            prune(model, 0.5)
    assert model.state_dict()["weight"].count_nonzero() == 8
    assert model.weight.count_nonzero() == 16


def test_a_state_dict_is_otherwise_the_models_own_memory():
    model = lower(SPEC, "torch")
    assert model.state_dict()["weight"].data_ptr() == model.weight.data_ptr()
