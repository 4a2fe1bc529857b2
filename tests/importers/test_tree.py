"""The spec has the paths and the ties of the module's `state_dict`."""

import copy

import numpy as np
import pytest
import torch
from frameworks import each_framework, run
from modules import imported, module_of, parameter
from safetensors.torch import load_model
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from isolayer import load, lower, save

pytestmark = pytest.mark.promises


def awkward():
    """Each name here is no identifier, or is one that a framework uses."""
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    inner = module_of(
        lambda self, x: self.name(x @ self.params[0] + self.variables["b c"]),
        params=nn.ParameterList([parameter(3, 3)]),
        variables=nn.ParameterDict({"b c": parameter(3)}),
        name=weight_norm(nn.Linear(3, 2)),
    )
    return nn.Sequential(first, nn.Tanh(), second, inner)


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    module = awkward()
    return module, imported(module, torch.randn(2, 3))


@each_framework
def test_the_written_spec_loads_the_state_dict_as_it_is(pair, backend):
    (module, found), x, members = pair, torch.randn(5, 3), {"__name__": __name__}
    exec(found.draft.text(""), members)
    model = load(lower(members["model"], backend), module.state_dict())
    np.testing.assert_allclose(run(model, x.numpy()), module(x).detach(), atol=1e-6)


def test_weights_trained_here_load_back(pair, tmp_path):
    model, module, x = copy.deepcopy(pair[1].model), awkward(), torch.randn(5, 3)
    assert dict(model.named_parameters()).keys() == dict(module.named_parameters()).keys()
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    module.load_state_dict(model.state_dict())
    save(model, tmp_path / "weights.safetensors")
    load_model(other := awkward(), tmp_path / "weights.safetensors")
    torch.testing.assert_close([module(x), other(x)], [model(x)] * 2)
    assert "note" not in pair[1].report()
