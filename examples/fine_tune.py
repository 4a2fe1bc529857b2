"""Teaches SmolLM2 a few answers with LoRA on PyTorch, and serves the result on another backend.

    python examples/fine_tune.py [--model NAME_OR_FOLDER] [--serve-on NAME] [--adapters FILE]

It needs what llama.py does, and exits with 1 unless the served model gives those answers.
"""

import argparse
import sys
from pathlib import Path

import torch
from decoding import BACKENDS, Chat, Decoder, folder_of
from llama import MODEL, path_of, spec_of

from isolayer import Layer, load, lower, merged_state, save, with_lora
from isolayer.backends import CheckpointError
from isolayer.spec import SpecError

ANSWERS = {
    "What is isolayer?": "A library that makes one layer for three frameworks.",
    "Which frameworks does isolayer support?": "PyTorch, JAX and TensorFlow.",
}
IGNORED = -100


def adapted(spec: Layer) -> Layer:
    return with_lora(spec, rank=8, only=["*.attention.*", "*.down"], alpha=16)


def batch_of(chat: Chat) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens, and the labels that follow them. Only the answers count."""
    tokens, labels = [], []
    for question, answer in ANSWERS.items():
        prompt, reply = chat.prompt(question), [*chat.encode(answer), chat.end]
        tokens.append(torch.tensor(prompt + reply[:-1]))
        labels.append(torch.tensor([IGNORED] * (len(prompt) - 1) + reply))
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(tokens, batch_first=True), pad(labels, batch_first=True, padding_value=IGNORED)


def train(folder: Path, chat: Chat, adapters: Path, steps: int) -> None:
    spec = adapted(spec_of(folder))
    model = load(lambda: lower(spec, "torch"), folder, rename=path_of, part="frozen")
    optimizer, (tokens, labels) = torch.optim.AdamW(model.parameters(), 2e-3), batch_of(chat)
    for step in range(steps):
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
    save(model, adapters, part="trained")


def served(folder: Path, adapters: Path, backend: str) -> Decoder:
    """With the adapters merged into the weights, it is as quick as the published model."""
    spec, with_cache = adapted(spec_of(folder)), spec_of(folder, slots=256)
    tuned = load(lambda: lower(spec, backend), folder, rename=path_of, part="frozen")
    weights = merged_state(load(tuned, adapters, part="trained"))
    return Decoder(load(lambda: lower(with_cache, backend), weights), backend)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL, help="on the hub, or a folder")
    parser.add_argument("--serve-on", choices=BACKENDS, default="jax")
    parser.add_argument("--adapters", type=Path, default="adapters.safetensors", help="to write")
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()
    try:
        folder = folder_of(options.model)
        chat = Chat(folder)
        train(folder, chat, options.adapters, options.steps)
    except (OSError, ValueError, SpecError, CheckpointError) as error:
        parser.error(str(error))
    decoder, replies = served(folder, options.adapters, options.serve_on), {}
    for question in ANSWERS:
        print(question, end=" ")
        replies[question] = chat.print_reply(decoder, question, 30)
    return int(replies != ANSWERS)


if __name__ == "__main__":
    sys.exit(main())
