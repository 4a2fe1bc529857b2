"""What the language models share: their files, their chat format, and decoding on each backend.

A model gives `slots`, the length of its cache, and `next_token(tokens, offset)`.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

BACKENDS = ["torch", "jax", "tensorflow"]


def folder_of(model: str) -> Path:
    """`model` is a folder, or a name on the Hugging Face hub."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer*.json", "*.jinja", "model*.safetensors*"]
    try:
        return Path(snapshot_download(model, allow_patterns=files))
    except Exception as error:
        raise OSError(f"{model} is no folder, and the hub did not give it: {error}") from error


def parsed(file: Path, parse: Callable[[str], Any] = json.loads) -> Any:
    content = file.read_bytes()
    try:
        return parse(content.decode())
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise ValueError(f"{file} is damaged ({error}). Copy or download it again.") from error


class Decoder:
    """Takes a model over, since on JAX each step gives its arrays up to the next."""

    def __init__(self, model: Any, backend: str) -> None:
        self.model, self._step = model, self._compiled(model, backend)

    def _compiled(self, model: Any, backend: str) -> Callable[..., Any]:
        if backend == "torch":
            import torch

            return torch.inference_mode()(model.eval().next_token)
        if backend == "tensorflow":
            import tensorflow as tf

            return tf.function(model.next_token, jit_compile=True)
        import jax

        # With the model donated, XLA writes into the cache in place.
        apply = jax.jit(type(model).apply, static_argnames="method", donate_argnums=0)

        def step(*arguments: np.ndarray) -> Any:
            token, self.model = apply(self.model, *arguments, method="next_token")
            return token

        return step

    def stream(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The likeliest `count` tokens after the prompt, one at a time."""
        if not prompt:
            raise ValueError("the prompt is empty. Give some text to continue.")
        if len(prompt) + count - 1 > self.model.slots:
            raise ValueError(
                f"a prompt of {len(prompt)} tokens and {count} more do not fit in a cache of "
                f"{self.model.slots} slots. Shorten the prompt, or ask for fewer tokens."
            )
        tokens, offset = [*prompt], 0
        for _ in range(count):
            token = int(self._step(np.array(tokens), np.array(offset)))
            tokens, offset = [token], offset + len(tokens)
            yield token


class Chat:
    """A model's tokenizer, and the template in which it has learned to answer."""

    def __init__(self, folder: Path) -> None:
        from jinja2.sandbox import SandboxedEnvironment
        from tokenizers import Tokenizer

        self.tokenizer = parsed(folder / "tokenizer.json", Tokenizer.from_str)
        config = parsed(folder / "tokenizer_config.json")
        self._marks = {name: config.get(name) for name in ("bos_token", "eos_token")}
        text = config.get("chat_template") or (folder / "chat_template.jinja").read_text("utf-8")
        self._template = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(
            text
        )
        self.end = self.tokenizer.token_to_id(config["eos_token"])

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def prompt(self, question: str) -> list[int]:
        messages = [{"role": "user", "content": question}]
        text = self._template.render(self._marks, messages=messages, add_generation_prompt=True)
        return self.encode(text)

    def print_reply(self, decoder: Decoder, question: str, most: int) -> str:
        from tokenizers.decoders import DecodeStream

        pieces, reply = DecodeStream(), ""
        for token in decoder.stream(self.prompt(question), most):
            if token == self.end:
                break
            piece = pieces.step(self.tokenizer, token) or ""  # a character may take several
            print(piece, end="", flush=True)
            reply += piece
        print()
        return reply
