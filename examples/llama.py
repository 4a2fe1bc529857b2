"""Llama, declared once. It loads published weights, and streams a reply on any backend.

    python examples/llama.py "What is a tensor?" [--model NAME_OR_FOLDER] [--backend NAME]

It needs `pip install huggingface_hub tokenizers jinja2`.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
from decoding import BACKENDS, Chat, Decoder, folder_of, parsed

from isolayer import Layer, Tensor, child, load, lower, ops, shaped, static
from isolayer.backends import CheckpointError
from isolayer.layers import Dense, Embedding, MultiHeadAttention, RMSNorm
from isolayer.spec import SpecError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Block(Layer):
    n: int = static()
    hidden: int = static()
    eps: float = static()
    attention: MultiHeadAttention
    attention_norm = child(lambda self: RMSNorm(self.n, self.eps))
    mlp_norm = child(lambda self: RMSNorm(self.n, self.eps))
    gate = child(lambda self: Dense(self.n, self.hidden, "silu", bias=None))
    up = child(lambda self: Dense(self.n, self.hidden, bias=None))
    down = child(lambda self: Dense(self.hidden, self.n, bias=None))

    def forward(self, x: Tensor, offset: Tensor | None = None) -> Tensor:
        y = self.attention_norm(x)
        x = x + (self.attention(y) if offset is None else self.attention.decode(y, offset))
        y = self.mlp_norm(x)
        return x + self.down(self.gate(y) * self.up(y))


class Llama(Layer):
    config: dict[str, Any] = static()  # as in a published config.json
    slots: int = static(default=0)  # the length of the cache. Training needs none.

    @child
    def words(self) -> Embedding:
        return Embedding(self.config["vocab_size"], self.config["hidden_size"])

    @child
    def blocks(self) -> list[Block]:
        return [self._block() for _ in range(self.config["num_hidden_layers"])]

    @child
    def norm(self) -> RMSNorm:
        return RMSNorm(self.words.n, self.config["rms_norm_eps"])

    @child
    def head(self) -> Embedding | None:
        is_tied = self.config.get("tie_word_embeddings")
        return None if is_tied else Embedding(self.words.count, self.words.n)

    def _block(self) -> Block:
        config = self.config
        rope = config.get("rope_parameters") or config
        is_plain = rope.get("rope_type", "default") == "default" and not config.get("rope_scaling")
        if not is_plain or config["model_type"] != "llama" or config["hidden_act"] != "silu":
            raise ValueError("this example is a Llama with SiLU, and no scaling of its positions.")
        attention = MultiHeadAttention(
            self.words.n,
            config["num_attention_heads"],
            causal=True,
            use_bias=False,
            key_heads=config.get("num_key_value_heads"),
            rotary=rope.get("rope_theta", 10000),
            cache_slots=self.slots,
        )
        return Block(self.words.n, config["intermediate_size"], config["rms_norm_eps"], attention)

    def _features(self, tokens: Tensor, offset: Tensor | None = None) -> Tensor:
        x = self.words(tokens)
        for block in self.blocks:
            x = block(x, offset)
        return self.norm(x)

    @shaped("int[batch time]")
    def forward(self, tokens: Tensor) -> Tensor:
        """The logits of the token after each position."""
        return self._features(tokens) @ (self.head or self.words).weight.T

    @shaped("int[time]", "int[]", when="slots")
    def next_token(self, tokens: Tensor, offset: Tensor) -> Tensor:
        """The likeliest token after these, which follow the `offset` that the cache holds."""
        last = self._features(tokens[None], offset)[0, -1]
        return ops.argmax((self.head or self.words).weight @ last)


PATHS = {
    "model.embed_tokens.weight": "words.weight",
    "model.norm.weight": "norm.scale",
    "lm_head.weight": "head.weight",
    "input_layernorm.weight": "attention_norm.scale",
    "post_attention_layernorm.weight": "mlp_norm.scale",
    **{f"mlp.{name}_proj.weight": f"{name}.weight" for name in ("gate", "up", "down")},
    **{
        f"self_attn.{name[0]}_proj.weight": f"attention.{name}.weight"
        for name in ("query", "key", "value", "output")
    },
}


def path_of(name: str) -> Any:
    """Our path for a published name. PyTorch's matrices are [n_out, n_in]."""
    found = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
    if not found or found[2] not in PATHS:
        return PATHS.get(name, name)
    path = f"blocks.{found[1]}.{PATHS[found[2]]}"
    return (path, np.transpose) if "_proj" in name else path


def spec_of(folder: Path, slots: int = 0) -> Llama:
    return Llama(parsed(folder / "config.json"), slots)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("question", nargs="?", default="What is a tensor?")
    parser.add_argument("--model", default=MODEL, help="on the hub, or a folder")
    parser.add_argument("--backend", choices=BACKENDS, default="torch")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--slots", type=int, default=2048, help="the length of the cache")
    options = parser.parse_args()
    try:
        folder = folder_of(options.model)
        chat, spec = Chat(folder), spec_of(folder, options.slots)
        model = load(lambda: lower(spec, options.backend), folder, rename=path_of)
        chat.print_reply(Decoder(model, options.backend), options.question, options.tokens)
    except (OSError, ValueError, SpecError, CheckpointError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
