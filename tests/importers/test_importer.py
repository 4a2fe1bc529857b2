"""`from_torch`: what it keeps of a module, and what it refuses."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from frameworks import each_framework, run
from modules import imported, module_of
from torch import nn
from torch.nn.utils import prune

from isolayer import layers, load, lower, ops, state
from isolayer.importers import Importer, from_torch, operators
from isolayer.spec import SpecError
from isolayer.spec.structure import array_fields

pytestmark = pytest.mark.promises


class Block(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(n, n, 3, padding=1, bias=False), nn.BatchNorm2d(n)

    def forward(self, x):
        return x + self.norm(self.conv(x)).relu_()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.dropout, self.head = (
            nn.Conv2d(3, 8, 3, 2),
            nn.Dropout(0.25),
            nn.Linear(8, 2),
        )
        self.blocks = nn.Sequential(*(Block(8) for _ in range(3)))
        self.stem.bias.requires_grad_(False)
        self.gain = torch.tensor([1.0, 2.0])

    def forward(self, images):
        return self.head(self.dropout(self.blocks(self.stem(images)).mean((2, 3)))) * self.gain


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    module = Network()
    module(torch.randn(4, 3, 9, 9))  # for running statistics that are not the first ones
    return module.eval(), imported(module, torch.randn(1, 3, 9, 8))


@each_framework
def test_it_agrees_at_other_sizes(network, backend):
    (module, found), x = network, torch.randn(3, 3, 12, 7)
    np.testing.assert_allclose(
        run(lower(found.spec, backend), x.numpy()), module(x).detach(), atol=1e-5
    )


def test_paths_layouts_and_roles_are_those_of_the_module(network):
    module, found = network
    model, roles = lower(found.spec, "torch"), array_fields(found.spec)
    assert state(model).keys() == module.state_dict().keys()
    Network().load_state_dict(model.state_dict())
    load(lower(found.spec, "numpy"), module.state_dict())
    assert [roles[path].role for path in ("stem.weight", "stem.bias", "gain")] == [
        "trainable",
        "buffer",
        "buffer",
    ]
    assert "gain is only an attribute" in found.report() and not module.training


def test_training_drops_out_and_keeps_statistics(network):
    (module, found), x = network, torch.randn(64, 3, 9, 9)
    model, original = lower(found.spec, "torch"), Network()
    original.load_state_dict(module.state_dict())
    assert not torch.equal(model(x), model(x))
    original(x), original(x)
    torch.testing.assert_close(model.state_dict(), original.state_dict())


def test_the_source_has_the_authors_classes_and_one_transposition(network):
    text = network[1].draft.text("")
    assert text.count("class Block(") == 1 and "for block in self.blocks:" in text
    assert text.count("moveaxis") == 1 and "in_channels: int = static()" in text
    assert "torch" not in text.replace("PyTorch", "")


class Scores(NamedTuple):
    logits: torch.Tensor
    extra: dict


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(11, 4, padding_idx=0), nn.Linear(4, 11, bias=False)
        self.head.weight, self.positions = self.words.weight, nn.Parameter(torch.randn(8, 4))

    def forward(self, batch, scale=1.0):
        x = self.words(batch["ids"]) + self.positions[: batch["ids"].shape[1]]
        if x.shape[1] > 1:
            x = x.cumsum(1) + 1
        return Scores(self.head(x) * scale, {"features": x, "nothing": None})


def test_ties_structure_and_limits_are_kept():
    module, ids = Tied(), torch.tensor([[0, 3, 5], [7, 1, 2]])
    found = imported(module, {"ids": ids}, scale=2.0)
    model = lower(found.spec, "torch")
    assert model.head is model.words and model.state_dict().keys() == module.state_dict().keys()
    result = model({"ids": ids[:1, :2]})
    torch.testing.assert_close(result.logits, module({"ids": ids[:1, :2]}, 2.0).logits)
    assert [*result.extra] == ["features", "nothing"] and "example: scale" in found.report()
    for length, limit in (9, "length <= 8"), (1, "length >= 2"):
        with pytest.raises(SpecError, match=limit):
            model({"ids": np.ones((2, length), int)})


def test_a_pruned_weight_has_a_mask_and_takes_the_kernel():
    module = prune.l1_unstructured(nn.Linear(6, 4), "weight", 0.5)
    spec = from_torch(module, x := torch.randn(3, 6))
    assert array_fields(spec)["weight_orig"].mask == "weight_mask"
    model = load(lower(spec, "torch", kernels="require"), module.state_dict())
    torch.testing.assert_close(model(x), module(x))
    assert "masked_product" in " ".join(model.forward.__code__.co_names) and prune.is_pruned(module)


def test_a_recurrent_layer_takes_any_length():
    module, x = nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), torch.randn(9, 3, 3)
    torch.testing.assert_close(
        lower(from_torch(module, torch.randn(4, 2, 3)), "torch")(x), module(x)
    )


class Gate(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Inverse(nn.Module):
    def forward(self, x):
        return torch.erfinv(x.tanh() / 2)


class Troubled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.inverse, self.dense = Gate(), Inverse(), nn.Linear(3, 3)

    def forward(self, x):
        return self.dense(self.inverse(self.gate(x)))


def test_one_error_lists_every_place():
    module, seen = Troubled(), []
    module.dense.register_forward_hook(lambda *call: seen.append(call))
    with pytest.raises(SpecError) as error:
        from_torch(module, torch.ones(2, 3))
    for part in [
        "in dense: a hook has side effects",
        "in gate: a branch or a shape depends on a tensor's values",
        "return x if x.sum() > 0 else -x",
        "in inverse: the operator aten.erfinv.default has no translation",
    ]:
        assert part in str(error.value)


def erfinv(x):
    y = x * 0.886
    for _ in range(4):
        y = y - (ops.erf(y) - x) * 0.8862269254527579 * ops.exp(y * y)
    return y


def gate(x):
    return ops.where(x.sum() > 0, x, -x)


def test_the_users_own_code_stands_in():
    importer = Importer({torch.ops.aten.erfinv: erfinv}, {"gate": layers.Sequential([gate])})
    module, x = Troubled(), -torch.rand(5, 3)
    found, members = importer.run(module, (torch.ones(2, 3),), {}), {"__name__": __name__}
    exec(found.draft.text(""), members)
    for model in found.model.eval(), load(lower(members["model"], "torch"), module.state_dict()):
        torch.testing.assert_close(model(x), module(x))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, upstream: -upstream)


class Adversary(nn.Module):
    def forward(self, x):
        return Reversal.apply(x)


def test_a_gradient_that_the_graph_lacks_is_noticed():
    with pytest.raises(SpecError, match=r"(?s)disagrees .* gradient of input 0.*ctx, x: x.clone"):
        from_torch(Adversary(), torch.ones(3))


def test_a_wrong_translation_in_training_alone_is_noticed(monkeypatch):
    monkeypatch.setitem(operators.TABLE, "native_dropout", lambda op: op.only(0) or "x")
    with pytest.raises(SpecError, match=r"disagrees .* in training"):
        from_torch(nn.Dropout(0.1), torch.ones(3))


def test_a_name_stays_text():
    key = "x]; raise SystemExit # _00000000000000_"
    module = type('A"; b', (nn.Module,), {"forward": lambda self, x: {key: self.parts[key](x)}})()
    module.parts = nn.ModuleDict({key: nn.Linear(2, 2)})
    assert [*lower(from_torch(module, torch.ones(3, 2)), "numpy")(np.ones((1, 2)))] == [key]
    module.register_parameter(key, nn.Parameter(torch.ones(1)))
    assert key in state(lower(from_torch(module, torch.ones(3, 2)), "numpy"))
    module.parts['"'] = nn.ReLU()
    with pytest.raises(SpecError, match="'\"' cannot be a key"):
        from_torch(module, torch.ones(3, 2))


def test_pytorchs_own_wrong_gradient_for_a_batch_of_one_is_not_held_against_the_spec():
    norm, x = nn.BatchNorm2d(3), torch.randn(1, 3, 4, 4)
    model = imported(module_of(lambda self, x: self.norm(x).flatten(2).mT, norm=norm), x).model
    model(x).backward(upstream := torch.randn(1, 16, 3))
    torch.testing.assert_close(model.norm.bias.grad, upstream.sum((0, 1)))


def test_what_is_no_tensor_in_an_argument_stays_as_it_is():
    module, x = module_of(lambda self, b: b["x"] / b.get("temperature", 1)), torch.randn(2, 3)
    found = imported(module, {"x": x, "temperature": 0.1})
    torch.testing.assert_close(found.model({"x": x}), x / 0.1)
    assert "what is no tensor in b" in found.report()


def test_a_branch_at_size_one_limits_only_its_own_mode():
    module = module_of(lambda self, x: x - x.mean(0) if self.training and len(x) > 1 else x)
    model, x = imported(module, torch.randn(2, 3)).model, torch.randn(1, 3)
    assert torch.equal(model.eval()(x), x)
    with pytest.raises(SpecError, match="batch >= 2"):
        model.train()(x)


def test_a_pruned_weight_that_is_frozen_stays_so():
    module = prune.l1_unstructured(nn.Linear(6, 4).double().requires_grad_(False), "weight", 0.5)
    assert not [*imported(module, torch.randn(3, 6).double()).model.parameters()]


def test_bytes_wrap_around():
    module, x = (
        module_of(lambda self, x: (x + 200).float()),
        torch.tensor([1, 2], dtype=torch.uint8),
    )
    assert lower(from_torch(module, x), "numpy")([55, 56]).tolist() == [255, 0]
