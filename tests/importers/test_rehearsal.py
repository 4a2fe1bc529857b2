"""What no captured graph shows is refused or noted, with its place."""

import random
from argparse import Namespace

import pytest
import torch
from modules import imported, module_of, parameter
from torch import nn

from isolayer.importers import Importer
from isolayer.spec import SpecError

pytestmark = pytest.mark.promises
X = torch.linspace(-1, 1, 6).reshape(2, 3)


def skips(self, x):
    return x if self.training and random.random() < 0.5 else self.dropout(x) * 2


def averages(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.mean(0).detach()
    return x - self.mean


def counts(self, x):
    self.steps += 1
    return x * self.steps


def leaves(self, x):
    return self.norm(self.dropout(x)) * torch.from_numpy(x.detach().numpy())


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, upstream: upstream.clamp(-100, 100))


def starts(self, x):
    if self.shift is None:
        self.shift = x.mean(0).detach()
    return x - self.shift


def grows(self, x):
    self.bank = torch.cat([self.bank, x.detach()])
    return x


def seeds(self, x):
    torch.manual_seed(0)
    return x + torch.rand_like(x)


def with_view():
    module = module_of(lambda self, x: self.dense(x) @ self.turned, dense=nn.Linear(3, 3))
    module.turned = module.dense.weight.detach().T
    return module


def with_shared_memory():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    module[1].weight.data = module[0].weight.data.T
    return module


def with_recording_hook():
    module, seen = nn.Linear(3, 3), {}
    module.register_forward_hook(lambda _, x, y: seen.setdefault(len(seen), y) * 2)
    return module


def with_gradient_hook():
    module = nn.Linear(3, 3)
    module.weight.register_hook(lambda slope: slope / 2)
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: module_of(skips, dropout=nn.Dropout()), "draws with `random`.*Only training"),
        (lambda: module_of(averages, mean=torch.zeros(3)), "changes mean. Make it a buffer"),
        (lambda: module_of(counts, steps=0), "disagrees.*a call changes steps"),
        (lambda: module_of(lambda self, x: Clipped.apply(x)), "disagrees.*autograd.Function"),
        (lambda: module_of(starts, shift=None), "disagrees.*(second call|afterwards)"),
        (lambda: module_of(grows, {"bank": X}), "changes the shape of the buffer bank"),
        (lambda: module_of(seeds), "it seeds PyTorch"),
        (with_view, "turned was worked out from a parameter once"),
        (with_shared_memory, "1.weight: it is another parameter than 0.weight"),
        (lambda: nn.ModuleDict({"in": nn.ReLU()}), "'in' cannot be a key"),
        (with_recording_hook, "a hook has side effects"),
        (with_gradient_hook, "in weight: a hook sees its gradient"),
        (lambda: nn.Linear(4, 2), "the example call fails in evaluation.*2x3 and 4x2"),
        (lambda: nn.Linear(3, 2, device="meta"), "on the meta device"),
        (lambda: nn.Linear(3, 2, dtype=torch.cfloat), "weight is complex"),
        (lambda: nn.DataParallel(nn.Linear(3, 2)), "Import its `.module`"),
        (lambda: module_of(lambda self, x: x.shape[0]), "Have it return tensors"),
    ],
)
def test_it_is_refused(make, message):
    with pytest.raises(SpecError, match=f"(?s){message}"):
        imported(make(), X)


def test_a_failed_capture_blames_nothing_else_and_prints_nothing(capfd):
    with pytest.raises(SpecError, match=r"values leave PyTorch.*\n.*x.detach") as error:
        imported(module_of(leaves, norm=nn.BatchNorm1d(3), dropout=nn.Dropout()), X)
    assert str(error.value).count("\n- ") == 1 and not capfd.readouterr().err


def test_training_can_be_left_out():
    found = Importer(evaluation_only=True).run(module_of(skips, dropout=nn.Dropout()), (X,), {})
    assert torch.equal(found.model.train()(X), 2 * X) and "in both modes" in found.report()


def test_what_makes_no_difference_yet_gets_a_note():
    def forward(self, x):
        self.steps["all"].append(x.sum())
        return x @ self.loose[0] * (len(self.steps["all"]) < 1000) + x.long() * 50257 % 11

    module = module_of(forward, steps={"all": []}, loose=[parameter(3, 3)])
    report = imported(module, X).report()
    assert "a call changes steps" in report and "a parameter is not in `state_dict`" in report
    assert "may pass 2**31" in report and module.steps == {"all": []}


def test_a_refused_import_leaves_the_weights_alone():
    module = nn.Embedding(5, 4, max_norm=0.1)
    before = module.weight.detach().clone()
    with pytest.raises(SpecError, match="a call changes the parameter weight"):
        imported(module, torch.arange(3))
    assert torch.equal(module.weight, before)


def test_an_object_among_the_arguments_is_not_filled():
    module, cache = (
        module_of(lambda self, x, cache: cache.kept.append(x) or x + 1),
        Namespace(kept=[]),
    )
    assert imported(module, X, cache) and cache.kept == []
    with pytest.raises(SpecError, match="holds tensors in a Namespace"):
        imported(module, X, Namespace(kept=[X]))
