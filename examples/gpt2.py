"""GPT-2, declared once. It loads published weights, and generates text on each backend.

    python examples/gpt2.py "The three frameworks" [--model NAME_OR_FOLDER] [--backend NAME]

It needs `pip install huggingface_hub tokenizers`.
"""

import argparse
import re
import time
from pathlib import Path
from typing import Any

from decoding import BACKENDS, Decoder, folder_of, parsed

from isolayer import (
    Buffer,
    Layer,
    Tensor,
    buffer,
    child,
    init,
    layers,
    load,
    lower,
    ops,
    shaped,
    static,
)
from isolayer.backends import CheckpointError
from isolayer.spec import SpecError


class Attention(Layer):
    """It has a cache of its own making, where llama.py takes that of `MultiHeadAttention`."""

    heads: int = static()
    depth: int = static()
    slots: int = static()
    past_keys: Buffer = buffer("1 heads slots depth", default=init.zeros, saved=False)
    past_values: Buffer = buffer("1 heads slots depth", default=init.zeros, saved=False)
    query_key_value = child(lambda self: layers.Dense(self.n, 3 * self.n))
    output = child(lambda self: layers.Dense(self.n, self.n))

    @property
    def n(self) -> int:
        return self.heads * self.depth

    @shaped("batch time n", "int[]")
    def forward(self, x: Tensor, offset: Tensor | None = None) -> Tensor:
        parts = ops.reshape(self.query_key_value(x), (*x.shape[:2], 3 * self.heads, -1))
        query, key, value = ops.split(ops.swapaxes(parts, 1, 2), 3, axis=1)
        if offset is None:
            heads = ops.attention(query, key, value, causal=True)
        else:
            self.past_keys.assign(ops.dynamic_update_slice(self.past_keys, key, offset, 2))
            self.past_values.assign(ops.dynamic_update_slice(self.past_values, value, offset, 2))
            heads = ops.attention(
                query, self.past_keys, self.past_values, causal=True, offset=offset
            )
        return self.output(ops.reshape(ops.swapaxes(heads, 1, 2), x.shape))


def gelu(x: Tensor) -> Tensor:
    return ops.gelu(x, approximate=True)


class Block(Layer):
    n: int = static()
    heads: int = static()
    slots: int = static()
    attention_norm = child(lambda self: layers.LayerNorm(self.n))
    attention = child(lambda self: Attention(self.heads, self.n // self.heads, self.slots))
    mlp_norm = child(lambda self: layers.LayerNorm(self.n))
    mlp = child(lambda self: layers.MLP([self.n, 4 * self.n, self.n], gelu))

    @shaped("batch time n", "int[]")
    def forward(self, x: Tensor, offset: Tensor | None = None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), offset)
        return x + self.mlp(self.mlp_norm(x))


class GPT2(Layer):
    vocabulary: int = static(default=50257)
    slots: int = static(default=1024)  # the longest text
    n: int = static(default=768)
    heads: int = static(default=12)
    depth: int = static(default=6)
    words = child(lambda self: layers.Embedding(self.vocabulary, self.n))
    positions = child(lambda self: layers.Embedding(self.slots, self.n))
    blocks = child(lambda self: [Block(self.n, self.heads, self.slots) for _ in range(self.depth)])
    norm = child(lambda self: layers.LayerNorm(self.n))

    def _features(self, tokens: Tensor, offset: Tensor | None = None) -> Tensor:
        start, time = 0 if offset is None else offset, tokens.shape[1]
        ops.require(time <= self.slots, "the text is longer than the context. Shorten it.")
        x = self.words(tokens) + self.positions.weight[start : start + time]
        for block in self.blocks:
            x = block(x, offset)
        return self.norm(x)

    @shaped("int[batch time]")
    def forward(self, tokens: Tensor) -> Tensor:
        """The logits of the token after each position."""
        return self._features(tokens) @ self.words.weight.T

    @shaped("int[time]", "int[]")
    def next_token(self, tokens: Tensor, offset: Tensor) -> Tensor:
        """The likeliest token after these, which follow the `offset` that the cache holds."""
        return ops.argmax(self.words.weight @ self._features(tokens[None], offset)[0, -1])


PATHS = {
    "wte": "words",
    "wpe": "positions",
    "ln_f": "norm",
    "ln_1": "attention_norm",
    "attn.c_attn": "attention.query_key_value",
    "attn.c_proj": "attention.output",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "mlp.layers.0",
    "mlp.c_proj": "mlp.layers.1",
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


def pretrained(folder: Path, backend: str) -> Any:
    config = parsed(folder / "config.json")
    spec = GPT2(*(config[k] for k in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")))
    return load(lambda: lower(spec, backend), folder, rename=path_of)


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
        tokenizer = parsed(folder / "tokenizer.json", Tokenizer.from_str)
        prompt = tokenizer.encode(options.prompt).ids
        for backend in options.backend or BACKENDS:
            decoder, started = Decoder(pretrained(folder, backend), backend), time.perf_counter()
            text = tokenizer.decode([*prompt, *decoder.stream(prompt, options.tokens)])
            print(f"{backend} ({time.perf_counter() - started:.1f} s): {text!r}")
    except (OSError, ValueError, SpecError, CheckpointError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
