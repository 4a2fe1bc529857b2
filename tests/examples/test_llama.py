"""The Llama examples: with small made-up weights, and under `make published` with real ones."""

import json
import sys
from pathlib import Path

import llama
import numpy as np
import pytest
from decoding import Chat, Decoder, folder_of
from frameworks import each_framework, run
from installed import torch
from safetensors.numpy import save_file

from isolayer import load, lower

CONFIG = {
    **{"model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 100},
    **{"vocab_size": 11, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "num_key_value_heads": 1},
}
BLOCK = {
    **{"input_layernorm": (8,), "post_attention_layernorm": (8,)},
    **{f"self_attn.{x}_proj": (4 if x in "kv" else 8, 8) for x in "qkvo"},
    **{"mlp.gate_proj": (6, 8), "mlp.up_proj": (6, 8), "mlp.down_proj": (8, 6)},
}
SHAPES = {
    **{"model.embed_tokens": (11, 8), "model.norm": (8,), "lm_head": (11, 8)},
    **{f"model.layers.0.{name}": shape for name, shape in BLOCK.items()},
}


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {f"{name}.weight": rng.standard_normal(s, np.float32) for name, s in SHAPES.items()}
    save_file(arrays, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def pretrained(folder, backend, slots):
    return load(lambda: lower(llama.spec_of(folder, slots), backend), folder, rename=llama.path_of)


def test_it_is_short():
    assert len(Path(llama.__file__).read_text().splitlines()) < 150


@pytest.mark.promises
@each_framework
def test_the_cache_changes_no_token(backend, folder):
    reference, expected = pretrained(folder, "numpy", 0), [3, 7]
    while len(expected) < 9:
        expected.append(reference([expected])[0, -1].argmax())
    assert len(set(expected[2:])) > 2
    decoder = Decoder(pretrained(folder, backend, 8), backend)
    assert [*decoder.stream([3, 7], 7)] == expected[2:]
    with pytest.raises(ValueError, match="do not fit in a cache of 8 slots"):
        next(decoder.stream([3, 7], 8))


def test_a_model_of_another_kind_is_refused(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"rope_scaling": {"factor": 8}}))
    with pytest.raises(ValueError, match="no scaling"):
        llama.spec_of(folder)


def test_a_truncated_config_is_named(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG)[:50])
    with pytest.raises(ValueError, match=r"config\.json is damaged"):
        llama.spec_of(folder)


@pytest.fixture(scope="module")
def published():
    import transformers

    folder = folder_of(llama.MODEL)
    peer = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        tokens = peer.generate(**prompt, do_sample=False, max_new_tokens=30)
        return folder, tokens.numpy(), peer(tokens).logits.numpy()


@pytest.mark.download
@each_framework
def test_it_agrees_with_the_transformers_library(published, backend):
    folder, tokens, logits = published
    model, prompt = pretrained(folder, backend, 128), Chat(folder).prompt("Why is the sky blue?")
    difference = np.abs(run(model, tokens) - logits).max()
    print(f"\n{backend}: the logits differ by at most {difference:.1e}")
    assert difference <= 1e-3
    assert [*prompt, *Decoder(model, backend).stream(prompt, 30)] == tokens[0].tolist()


@pytest.mark.download
def test_what_pytorch_has_learned_is_served_on_jax(tmp_path, monkeypatch):
    import fine_tune

    monkeypatch.setattr(sys, "argv", ["fine_tune.py", f"--adapters={tmp_path / 'a.safetensors'}"])
    assert fine_tune.main() == 0
