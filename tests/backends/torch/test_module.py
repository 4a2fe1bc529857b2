import numpy as np
import pytest
import torch
from specimens import Centre, Classifier, Offset, sparse_network

from isolayer.backends import lower, move, state
from isolayer.backends.torch import BACKEND
from isolayer.layers import Dense, Sequential, TopK
from isolayer.spec import Layer, SpecError


def test_roles_are_pytorchs_own():
    model = lower(Offset(), "torch")
    assert isinstance(model, torch.nn.Module)
    assert [name for name, _ in model.named_parameters()] == ["weight"]
    assert list(model.state_dict()) == ["weight", "offset", "precise", "order"]
    assert set(lower(Classifier(4), "torch").state_dict()) == set(
        state(lower(Classifier(4), "jax"))
    )


def test_everything_follows_a_move():
    model = move(lower(Sequential([Offset(), TopK(k=1)]), "torch"), "meta")
    assert {array.device.type for array in [*model.parameters(), *model.buffers()]} == {"meta"}
    assert len(list(model.buffers())) == 7
    assert model(np.ones((2, 3))).is_meta
    assert model.layers[1](np.ones((2, 3))).is_meta
    with torch.device("meta"):
        assert lower(Dense(2, 2), "torch").weight.is_meta


def test_a_cast_leaves_alone_what_names_its_dtype():
    model = lower(Offset(), "torch").bfloat16()
    assert model(np.ones(3)).dtype == model.offset.dtype == torch.bfloat16
    assert (model.float().precise.item(), model.order.dtype) == (257, torch.int64)


def test_autocast():
    model = lower(sparse_network(), "torch")
    with torch.autocast("cpu", torch.bfloat16):
        assert model(torch.ones(2, 4).bfloat16()).isfinite().all()


def test_one_graph_serves_every_batch_size():
    model, graphs = lower(sparse_network(), "torch", kernels="require"), []
    torch.compiler.reset()
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for batch in (2, 5, 9):
        x = torch.randn(batch, 4)
        torch.testing.assert_close(compiled(x), model(x))
    assert len(graphs) == 1


def test_several_arguments_and_assignments_compile():
    torch.compiler.reset()
    model, x = lower(Classifier(4), "torch"), torch.randn(3, 4)
    torch.testing.assert_close(
        torch.compile(model, fullgraph=True, backend="aot_eager")(x, x), model(x, x)
    )
    centre = lower(Centre(4), "torch")
    torch.compile(centre, fullgraph=True, backend="aot_eager")(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(centre.mean, x.detach().sum(0) / 8)
    assert not centre.mean.requires_grad


def test_the_reserved_names_are_complete():
    public = {name for name in dir(torch.nn.Module()) if not name.startswith("_")}
    assert public - BACKEND.dialect.reserved == {"forward"}


def test_a_key_that_a_module_dict_uses_is_refused():
    class Attention(Layer):
        parts: dict

        def forward(self, x):
            return self.parts["keys"](x)

    with pytest.raises(SpecError, match="Attention: 'keys' cannot be a key of parts"):
        lower(Attention({"keys": Dense(1, 1)}), "torch")
