"""GPT-2, declared once. It loads published weights, and generates text on each backend.

    python examples/gpt2.py "The three frameworks" [--model NAME_OR_FOLDER] [--backend NAME]

It needs `pip install huggingface_hub tokenizers`.
"""

import argparse
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from isolayer import Layer, Tensor, child, layers, load, lower, ops, shaped, static
from isolayer.backends import CheckpointError
from isolayer.spec import SpecError

BACKENDS = ["torch", "jax", "tensorflow"]
FILES = ["config.json", "tokenizer.json", "model.safetensors"]


class Attention(Layer):
    n: int = static()
    heads: int = static()

    @child
    def query_key_value(self) -> layers.Dense:
        return layers.Dense(self.n, 3 * self.n)

    @child
    def output(self) -> layers.Dense:
        return layers.Dense(self.n, self.n)

    @shaped("batch time n")
    def forward(self, x: Tensor) -> Tensor:
        parts = ops.reshape(self.query_key_value(x), (*x.shape[:2], 3 * self.heads, -1))
        query, key, value = ops.split(ops.swapaxes(parts, 1, 2), 3, axis=1)
        heads = ops.attention(query, key, value, causal=True)
        return self.output(ops.reshape(ops.swapaxes(heads, 1, 2), x.shape))


class GPT2(Layer):
    vocabulary: int = static(default=50257)
    context: int = static(default=1024)
    n: int = static(default=768)
    heads: int = static(default=12)
    depth: int = static(default=6)

    @child
    def words(self) -> layers.Embedding:
        return layers.Embedding(self.vocabulary, self.n)

    @child
    def positions(self) -> layers.Embedding:
        return layers.Embedding(self.context, self.n)

    @child
    def blocks(self) -> list[dict[str, layers.Residual]]:
        return [self._block() for _ in range(self.depth)]

    @child
    def norm(self) -> layers.LayerNorm:
        return layers.LayerNorm(self.n)

    def _block(self) -> dict[str, layers.Residual]:
        mlp = layers.MLP([self.n, 4 * self.n, self.n], lambda x: ops.gelu(x, approximate=True))
        return {
            "attention": layers.Residual(
                layers.Sequential([layers.LayerNorm(self.n), Attention(self.n, self.heads)])
            ),
            "mlp": layers.Residual(layers.Sequential([layers.LayerNorm(self.n), mlp])),
        }

    @shaped("int[batch time]")
    def features(self, tokens: Tensor) -> Tensor:
        time = tokens.shape[1]
        ops.require(time <= self.context, "the text is longer than the context. Shorten it.")
        x = self.words(tokens) + self.positions.weight[:time]
        for block in self.blocks:
            x = block["mlp"](block["attention"](x))
        return self.norm(x)

    @shaped("int[batch time]")
    def forward(self, tokens: Tensor) -> Tensor:
        """The logits of the token after each position."""
        return self.features(tokens) @ self.words.weight.T

    @shaped("int[time]", "int[]")
    def next_token(self, tokens: Tensor, length: Tensor) -> Tensor:
        """The likeliest token after the first `length`. Any later ones are padding."""
        return ops.argmax(self.words.weight @ self.features(tokens[None])[0, length - 1])


PATHS = {
    "wte": "words",
    "wpe": "positions",
    "ln_f": "norm",
    "ln_1": "attention.body.layers.0",
    "attn.c_attn": "attention.body.layers.1.query_key_value",
    "attn.c_proj": "attention.body.layers.1.output",
    "ln_2": "mlp.body.layers.0",
    "mlp.c_fc": "mlp.body.layers.1.layers.0",
    "mlp.c_proj": "mlp.body.layers.1.layers.1",
}


def path_of(name: str) -> str | None:
    """Our path for a published name. None skips the causal masks and the tied output matrix."""
    found = re.fullmatch(r"(?:transformer\.)?(?:h\.(\d+)\.)?(.+)\.(\w+)", name)
    if not found or found[2] not in PATHS:
        return None if found and found[2] in ("attn", "lm_head") else name
    block, layer, field = found.groups()
    if layer.startswith("ln_"):
        field = {"weight": "scale", "bias": "shift"}.get(field, field)
    path = f"{PATHS[layer]}.{field}"
    return f"blocks.{block}.{path}" if block else path


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import hf_hub_download

    [folder] = {Path(hf_hub_download(model, file)).parent for file in FILES}
    return folder


def pretrained(folder: Path, backend: str) -> Any:
    config = json.loads((folder / "config.json").read_text("utf-8"))
    spec = GPT2(*(config[k] for k in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")))
    return load(lower(spec, backend), folder / "model.safetensors", rename=path_of)


def compiled_step(model: Any, backend: str) -> Callable[..., Any]:
    if backend == "jax":
        import jax

        step = jax.jit(type(model).next_token)
        return lambda *arguments: step(model, *arguments)
    if backend == "tensorflow":
        import tensorflow as tf

        return tf.function(model.next_token)
    return model.eval().requires_grad_(False).next_token


def generate(model: Any, backend: str, prompt: list[int], count: int) -> list[int]:
    """Greedy. The text is padded to its final length, so that the step compiles only once."""
    step, tokens = compiled_step(model, backend), np.array(prompt + [0] * count)
    for length in range(len(prompt), len(tokens)):
        tokens[length] = int(step(tokens, np.array(length)))
    return tokens.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="The best way to test a program is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="default: all three")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    options = parser.parse_args()
    from tokenizers import Tokenizer

    try:
        folder = folder_of(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"{options.model} is no folder, and the hub did not give it: {error}")
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        parser.error(f"{folder} lacks {', '.join(missing)}. Give a folder with a GPT-2 model.")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(options.prompt).ids
    if not prompt:
        parser.error("the prompt is empty. Give some text to continue.")
    for backend in options.backend or BACKENDS:
        try:
            model, started = pretrained(folder, backend), time.perf_counter()
            text = tokenizer.decode(generate(model, backend, prompt, options.tokens))
        except (SpecError, CheckpointError) as error:
            parser.error(str(error))
        print(f"{backend} ({time.perf_counter() - started:.1f} s): {text!r}")


if __name__ == "__main__":
    main()
