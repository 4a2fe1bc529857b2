"""Imports published models, and compares each with its original on each backend, at other sizes.

python -m benchmarks.importing.published [NAME ...]
"""

import sys
import time
import warnings
from typing import Any

import torch
import transformers

from benchmarks.importing.architectures import Arguments, ids, images, text, two_texts
from benchmarks.importing.sweep import LIMIT, differences
from isolayer.importers import Importer


def speech(other: bool) -> dict[str, Any]:
    return {
        "input_features": torch.randn(1 + other, 80, 3000),
        "decoder_input_ids": ids(other, 5)[: 1 + other],
    }


MODELS: dict[str, tuple[str, Arguments]] = {
    "google-bert/bert-base-uncased": ("BertModel", text),
    "microsoft/resnet-50": ("ResNetForImageClassification", images("pixel_values", 64, 96)),
    "google/vit-base-patch16-224": ("ViTForImageClassification", images("pixel_values", 224, 224)),
    "google-t5/t5-small": ("T5ForConditionalGeneration", two_texts),
    "openai/whisper-tiny": ("WhisperForConditionalGeneration", speech),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("LlamaForCausalLM", text),
}


def agrees(name: str) -> bool:
    torch.manual_seed(0)
    kind, arguments = MODELS[name]
    module = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    module.config.use_cache, started = False, time.perf_counter()
    imported = Importer().run(module, (), arguments(False))
    seconds, lines = time.perf_counter() - started, imported.draft.text("").count("\n")
    found = differences(imported.spec, module, arguments(True))
    shown = ", ".join(f"{backend} {gap:.0e}" for backend, gap in found.items())
    print(f"{name}: {seconds:.0f} s, {lines} lines; {shown}", flush=True)
    return all(gap <= LIMIT for gap in found.values())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(not all([*map(agrees, sys.argv[1:] or MODELS)]))
