"""Each fails if PyTorch changes a private function in a way that nothing else would show."""

import torch
from torch import nn

from isolayer.importers import private


def test_an_autograd_function_is_told_from_no_grad():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(private.is_in_autograd_function())
            return x

    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            seen.append(private.is_in_autograd_function())
    Probe.apply(torch.ones(1))
    assert seen == [False, False, False, True]


def test_hooks_children_and_persistence_are_found():
    module, child = nn.Linear(1, 1), nn.ReLU()
    module.first = module.second = child
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.register_forward_pre_hook(min), module.register_forward_hook(max)
    module.register_full_backward_hook(abs), module.weight.register_hook(len)
    assert [[*hooks.values()] for hooks in private.forward_hooks(module)] == [[min], [max]]
    assert private.backward_hooks(module) == [abs] and private.gradient_hooks(module.weight) == [
        len
    ]
    assert private.children_of(module) == {"first": child, "second": child}
    assert not private.is_persistent(module, "cache")


def test_a_survey_looks_like_an_export():
    with private.as_if_exporting():
        assert torch.compiler.is_exporting() and torch.compiler.is_compiling()
    assert not torch.compiler.is_exporting()
