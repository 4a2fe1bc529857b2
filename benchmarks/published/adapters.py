"""A step of AdamW with LoRA of rank 8 on every projection, for 4 x 128 tokens, on PyTorch.

Both start from the same adapters. Memory is the rise of a fresh process during a step.
"""

import statistics
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import peft
import torch
import transformers
from decoding import folder_of
from llama import MODEL, path_of, spec_of

from benchmarks.allocator import use_fresh_pages
from isolayer import load, lower, with_lora
from isolayer.cli.bench import memory
from isolayer.cli.bench.timing import milliseconds, with_spread

RANK, ALPHA, TOKENS, ROUNDS, LIMIT = 8, 16, (4, 128), 5, 1.05


def steps() -> dict[str, Callable[[], float]]:
    folder = folder_of(MODEL)
    spec = with_lora(spec_of(folder), RANK, only="blocks.*", alpha=ALPHA)
    ours = load(lambda: lower(spec, "torch"), folder, rename=path_of, part="frozen")
    base = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    peer = peft.get_peft_model(base, config).train()
    for name, layer in base.named_modules():
        if hasattr(layer, "lora_A"):
            path, _ = path_of(f"{name}.weight")
            layer.lora_A.default.weight.data.copy_(ours.get_parameter(f"{path}_a").T)
    tokens = torch.randint(1000, 2000, TOKENS, generator=torch.Generator().manual_seed(0))

    def step_of(model: torch.nn.Module, logits: Callable[[], torch.Tensor]) -> Callable[[], float]:
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)

        def step() -> float:
            labels = tokens.roll(-1, 1).flatten()
            loss = torch.nn.functional.cross_entropy(logits().flatten(0, 1), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return step

    return {
        "isolayer": step_of(ours, lambda: ours(tokens)),
        "PEFT": step_of(peer, lambda: peer(tokens, use_cache=False).logits),
    }


def print_growth() -> None:
    use_fresh_pages()
    for step in steps().values():
        step()
        print(memory.growth(step))


def main() -> bool:
    both = steps()
    ours, theirs = ([step() for _ in range(3)] for step in both.values())
    gap = np.abs(np.subtract(ours, theirs)).max()
    times = milliseconds(both, ROUNDS)
    ratios = np.divide(times["isolayer"], times["PEFT"])
    command = [sys.executable, "-m", "benchmarks.published.adapters", "memory"]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    own, peers = map(float, done.stdout.split())
    print(
        f"a LoRA step: {with_spread([*ratios], 2)} of PEFT's "
        f"{statistics.median(times['PEFT']):.0f} ms, and {own / peers:.2f} of its "
        f"{peers / 1e6:.0f} MB (at most {LIMIT}). The losses fall from {ours[0]:.3f} to "
        f"{ours[-1]:.3f}, and differ by {gap:.0e}."
    )
    return gap < 1e-3 and max(statistics.median(ratios), own / peers) <= LIMIT


if __name__ == "__main__":
    print_growth() if sys.argv[1:] else sys.exit(not main())
