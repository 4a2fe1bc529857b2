"""Buffers change as the module's do, step after step."""

import copy

import pytest
import torch
from modules import imported, module_of
from torch import nn

pytestmark = pytest.mark.promises


def replaces(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.mean(0).detach()
    self.count = self.count + 1
    self.peak.data.copy_(torch.maximum(self.peak, x.data.amax(0)))
    return x - self.mean


def averaging():
    buffers = {"mean": torch.zeros(3), "count": torch.tensor(0), "peak": torch.zeros(3)}
    return nn.Sequential(module_of(replaces, buffers))


def siamese():
    """Its norm has two names, and its second call comes first in the sum."""

    def forward(self, x):
        first = self.encoder(x)
        return self.encoder(2 * x + 1) - first

    encoder = nn.Sequential(nn.BatchNorm1d(3), nn.Tanh())
    return module_of(forward, encoder=encoder, norm=encoder[0])


@pytest.mark.parametrize("make", [averaging, siamese])
def test_three_steps_leave_the_same_buffers(make):
    module = make()
    before = copy.deepcopy(module.state_dict())
    model = imported(module, torch.randn(4, 3)).model.train()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    for x in torch.randn(3, 5, 3):
        torch.testing.assert_close(model(x), module(x))
    torch.testing.assert_close(model.state_dict(), module.state_dict())
