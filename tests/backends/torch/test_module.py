import numpy as np
import pytest
import torch
from specimens import Centre, Classifier, Offset, sparse_network
from stream_holders import positions, stream_holder

from isolayer.backends import lower, move, state
from isolayer.backends.torch import BACKEND
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dense, MaskedDense, Sequential, TopK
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


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_stores_zero_under_the_mask(assign):
    model = torch.nn.Sequential(lower(MaskedDense(2, 1, [[True], [True]], bias=None), "torch"))
    weight, mask = torch.tensor([[1.0], [torch.nan]]), torch.tensor([[True], [False]])
    model.load_state_dict({"0.weight": weight, "0.mask": mask}, assign=assign)
    assert model[0].weight.tolist() == [[1], [0]]
    assert weight[1].isnan()
    model.load_state_dict({"0.mask": ~mask}, strict=False, assign=assign)
    assert [parameter.tolist() for parameter in model.parameters()] == [[[0], [0]]]
    assert model[0].weight.requires_grad


@pytest.mark.parametrize("made_on", ["meta", "cpu"])
@pytest.mark.parametrize("assign", [False, True])
def test_constants_and_streams_survive_the_meta_device(made_on, assign):
    def make():
        scaled = as_layer(lambda x: x * np.array([0.1, 0.2, 0.3]), "... 3")
        layers = lower(Sequential([Offset(), scaled, TopK(k=2)]), "torch", kernels="off")
        return torch.nn.ModuleList([layers, stream_holder("torch")])

    expected = make().double()
    with torch.device(made_on):
        model = make()
    if made_on == "cpu":
        model[1]._stream[2] = expected[1]._stream[2] = 7
    model.to("meta")
    if not assign:
        model.to_empty(device="cpu").double()
    model.load_state_dict(expected.state_dict(), assign=assign)
    x = np.ones((2, 3))
    assert torch.equal(model[0](x), expected[0](x))
    assert model[0].layers[2](x).dtype == torch.float64
    assert positions(model[1]) == positions(expected[1])
    assert list(model.state_dict()) == list(expected.state_dict())


def test_to_empty_keeps_a_streams_position():
    model = stream_holder("torch", depth=0)
    model._stream[2] = 7
    before = positions(model)
    assert positions(model.to_empty(device="cpu")) == before


def test_pytorchs_own_casts_round_constants_afresh():
    model = lower(Offset(), "torch").half()
    assert model._manifest.dtype == "float16"
    assert torch.equal(model.float()._constant_3, torch.tensor([0.1, 0.2, 0.3]))
    assert model.double()._constant_3.tolist() == [0.1, 0.2, 0.3]


def test_export_with_a_symbolic_batch():
    model = lower(Sequential([Dense(4, 3), Centre(3)]), "torch").eval()
    sizes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=sizes).module()
    x = torch.randn(7, 4)
    torch.testing.assert_close(exported(x), model(x))
