"""Greedy decoding with 2,048 slots: 64 tokens after a prompt of 128, in float32."""

import statistics
import sys

import numpy as np
import torch
import transformers
from decoding import BACKENDS, Chat, Decoder, folder_of
from llama import MODEL, path_of, spec_of

from isolayer import load, lower
from isolayer.cli.bench.timing import milliseconds, with_spread

SLOTS, PROMPT, TOKENS, ROUNDS = 2048, 128, 64, 3
TARGETS = {"torch": 1, "jax": 1, "tensorflow": 0.8}


def main(backends: list[str]) -> bool:
    folder = folder_of(MODEL)
    peer = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    peer.generation_config.eos_token_id = None
    story = " ".join(f"On day {day} the ship sailed {7 * day} miles." for day in range(1, 20))
    prompt, is_met = Chat(folder).encode(story)[:PROMPT], True

    def theirs() -> list[int]:
        given = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(given), "max_new_tokens": TOKENS}
        return peer.generate(given, do_sample=False, **options)[0, PROMPT:].tolist()

    def compare(backend: str) -> bool:
        model = load(lambda: lower(spec_of(folder, SLOTS), backend), folder, rename=path_of)
        decoder, replies = Decoder(model, backend), []
        runs = {
            "ours": lambda: replies.append([*decoder.stream(prompt, TOKENS)]),
            "theirs": lambda: replies.append(theirs()),
        }
        times = milliseconds(runs, ROUNDS)
        speeds = np.divide(times["theirs"], times["ours"])
        ours, peers = (1000 * TOKENS / statistics.median(each) for each in times.values())
        is_same = all(reply == replies[0] for reply in replies)
        print(
            f"decoding on {backend}: {ours:.1f} tokens a second, transformers {peers:.1f}: "
            f"{with_spread([*speeds], 2)} (at least {TARGETS[backend]}), "
            f"{'the same' if is_same else 'OTHER'} tokens"
        )
        return is_same and statistics.median(speeds) >= TARGETS[backend]

    for backend in backends:
        is_met &= compare(backend)
    return is_met


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or BACKENDS))
