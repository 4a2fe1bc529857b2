"""What `torch.export` alone would lose, fix or take hours over."""

import pytest
import torch
from modules import imported, module_of, parameter
from torch import nn

pytestmark = pytest.mark.promises


def test_no_grad_stops_the_gradient():
    def forward(self, x):
        with torch.no_grad():
            target = x * self.weight
            self.mean.mul_(0.9).add_(target.mean(0) * self.training)
        return target * self.weight - self.mean

    module = module_of(forward, {"mean": torch.zeros(3)}, weight=parameter(3))
    model, x = imported(module, torch.randn(2, 3)).model, torch.randn(4, 3)
    model(x).sum().backward()
    torch.testing.assert_close(model.weight.grad, (x * module.weight).sum(0))


def test_len_distances_and_distributions_leave_the_batch_open():
    def forward(self, x):
        gaps = torch.cdist(x, self.codes) / len(x)
        return torch.distributions.Normal(gaps, 1.0).log_prob(gaps * 2)

    found = imported(module_of(forward, codes=parameter(4, 3)), torch.randn(5, 3))
    assert found.draft.signature == 'x="batch 3"'


def test_limits_that_follow_from_the_others_are_dropped():
    module = module_of(lambda self, x: x.reshape(*x.shape[:2], -1, 2).sum(-1) * torch.ones(2))
    assert imported(module, torch.randn(2, 3, 4)).draft.signature == 'x="batch length 4"'


def test_sizes_that_grow_too_intricate_are_fixed():
    def forward(self, x):
        for window in 3, 5, 7, 3, 5, 7, 3, 5:
            x = nn.functional.pad(x, (0, -x.shape[1] % window))
        return x

    found = imported(module_of(forward), torch.randn(2, 8))
    assert found.draft.signature == 'x="batch 8"' and "too intricate" in found.report()


def test_a_mask_and_shared_heads_are_not_filled_out():
    def forward(self, x, mask):
        batch, _, length, depth = x.shape
        rows, columns = torch.arange(batch)[:, None, None, None], torch.arange(length)
        allowed = (columns[:, None] >= 0) & mask[rows, columns]
        key = x[:, :2, None].expand(batch, 2, 2, length, depth).reshape(x.shape)
        return nn.functional.scaled_dot_product_attention(x, key, key, allowed)

    found = imported(module_of(forward), torch.randn(3, 4, 5, 2), torch.rand(3, 5) > 0.2)
    assert "arange" not in found.draft.text("") and "broadcast_to" not in found.draft.text("")
