"""Each export gives the reference's numbers for a new batch size, where there is no isolayer."""

import numpy as np
import pytest
from installed import jax, onnxruntime, tf, torch
from isolation import run_without_isolayer
from shipped import SHIPPED, expected_of, model_of

# The manual's examples try each export quickly.
pytestmark = [pytest.mark.promises, pytest.mark.parametrize("name", SHIPPED)]


def assert_saved(name, folder):
    np.testing.assert_allclose(np.load(folder / "y.npy"), expected_of(name), 0, 1e-4)


def test_onnx(name, tmp_path):
    (_, method, x), model = SHIPPED[name], model_of(name, "torch").eval()
    model.forward = getattr(model, method)
    example, file = (torch.tensor(x[:3]),), tmp_path / "model.onnx"
    torch.onnx.export(model, example, file, dynamic_shapes=[{0: "batch"}], verbose=False)
    [y] = onnxruntime.InferenceSession(file).run(None, {"x": x})
    np.testing.assert_allclose(y, expected_of(name), 0, 1e-4)


def test_a_saved_model(name, tmp_path):
    (_, method, x), model = SHIPPED[name], model_of(name, "tensorflow")
    signature = [tf.TensorSpec([None, x.shape[1]])]
    model.serve = tf.function(getattr(model, method), input_signature=signature)
    tf.saved_model.save(model, str(tmp_path / "saved"))
    np.save(tmp_path / "x.npy", x)
    script = "import numpy as np, tensorflow as tf\nmodel = tf.saved_model.load('saved')\n"
    run_without_isolayer(
        f"{script}np.save('y', model.serve(np.load('x.npy')))", "tensorflow", tmp_path
    )
    assert_saved(name, tmp_path)


def test_a_jax_export(name, tmp_path):
    (_, method, x), model = SHIPPED[name], model_of(name, "jax")
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"batch, {x.shape[1]}"), "float32")
    exported = jax.export.export(jax.jit(getattr(model, method)))(batch)
    (tmp_path / "model.bin").write_bytes(exported.serialize())
    np.save(tmp_path / "x.npy", x)
    script = "import numpy as np, jax\nf = jax.export.deserialize(open('model.bin', 'rb').read())\n"
    run_without_isolayer(f"{script}np.save('y', f.call(np.load('x.npy')))", "jax", tmp_path)
    assert_saved(name, tmp_path)
