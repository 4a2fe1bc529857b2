"""The GPT-2 example: with small made-up weights, and under `make published` with real ones."""

import json

import gpt2
import numpy as np
import pytest
from decoding import Decoder
from frameworks import each_framework, run
from installed import torch
from safetensors.numpy import save_file

SHAPES = {
    "wte.weight": (11, 4),
    "wpe.weight": (8, 4),
    "h.0.attn.bias": (1, 1, 8, 8),
    **{
        f"{n}.{field}": (4,)
        for n in ("h.0.ln_1", "h.0.ln_2", "ln_f")
        for field in ("weight", "bias")
    },
}
for _name, _shape in {
    "attn.c_attn": (4, 12),
    "attn.c_proj": (4, 4),
    "mlp.c_fc": (4, 16),
    "mlp.c_proj": (16, 4),
}.items():
    SHAPES |= {f"h.0.{_name}.weight": _shape, f"h.0.{_name}.bias": _shape[1:]}


@each_framework
@pytest.mark.promises
def test_it_reads_published_names_and_the_cache_changes_nothing(backend, tmp_path):
    rng = np.random.default_rng(1)
    arrays = {f"transformer.{k}": rng.standard_normal(s, np.float32) for k, s in SHAPES.items()}
    arrays["transformer.wpe.weight"] *= 30  # so that the text does not just repeat one token
    arrays["transformer.ln_f.bias"] *= 0
    save_file(arrays, tmp_path / "model.safetensors")
    config = {"vocab_size": 11, "n_positions": 8, "n_embd": 4, "n_head": 2, "n_layer": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    reference, expected = gpt2.pretrained(tmp_path, "numpy"), [3, 7]
    while len(expected) < 8:
        expected.append(reference([expected])[0, -1].argmax())
    assert len(set(expected[2:])) > 1
    decoder = Decoder(gpt2.pretrained(tmp_path, backend), backend)
    assert [*decoder.stream([3, 7], 6)] == expected[2:]


@pytest.fixture(scope="module")
def published():
    import transformers

    folder = gpt2.folder_of("distilbert/distilgpt2")
    peer = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    text = "A layer is declared once, and every framework gets the same numbers from it, because"
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        tokens = peer.generate(prompt, do_sample=False, min_new_tokens=30, max_new_tokens=30)
        return folder, prompt[0].tolist(), tokens.numpy(), peer(tokens).logits.numpy()


@pytest.mark.download
@each_framework
def test_it_agrees_with_the_transformers_library(published, backend):
    folder, prompt, tokens, logits = published
    model = gpt2.pretrained(folder, backend)
    difference = np.abs(run(model, tokens) - logits).max()
    print(f"\n{backend}: the logits differ by at most {difference:.1e}")
    assert difference <= 1e-3
    assert [*prompt, *Decoder(model, backend).stream(prompt, 30)] == tokens[0].tolist()
