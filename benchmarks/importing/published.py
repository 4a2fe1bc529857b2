"""Imports published models, and compares each with its original on each backend, at other sizes.

python -m benchmarks.importing.published [NAME ...]
"""

import runpy
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

from benchmarks.importing.architectures import Arguments, ids, images, text, two_texts
from benchmarks.importing.sweep import LIMIT, differences
from isolayer import load, lower, state
from isolayer.importers import Importer
from isolayer.importers.importer import Import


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
# transformers itself renames their arrays as it loads them, or ignores one.
RENAMED = "google-bert/bert-base-uncased", "google/vit-base-patch16-224"
SPARE = {
    "google-t5/t5-small": ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"]
}


def difference_from_file(imported: Import, file: str, spare: list[str]) -> float:
    """Of the written source, once it has loaded the published file under its own names."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "spec.py")
        source.write_text(imported.draft.text("constants.safetensors"))
        save_file(imported.draft.constants, source.with_name("constants.safetensors"))
        spec = runpy.run_path(str(source))["model"]
    loaded = state(load(lambda: lower(spec, "torch"), file, rename=dict.fromkeys(spare)))
    return max(np.abs(loaded[path] - x).max() for path, x in state(imported.model).items())


def agrees(name: str) -> bool:
    torch.manual_seed(0)
    kind, arguments = MODELS[name]
    module = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    module.config.use_cache, started = False, time.perf_counter()
    imported = Importer().run(module, (), arguments(False))
    seconds, lines = time.perf_counter() - started, imported.draft.text("").count("\n")
    found = differences(imported.spec, module, arguments(True))
    if name not in RENAMED:
        file = huggingface_hub.hf_hub_download(name, "model.safetensors")
        found["its file"] = difference_from_file(imported, file, SPARE.get(name, []))
    shown = ", ".join(f"{backend} {gap:.0e}" for backend, gap in found.items())
    print(f"{name}: {seconds:.0f} s, {lines} lines; {shown}", flush=True)
    return all(gap <= LIMIT for gap in found.values())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(not all([*map(agrees, sys.argv[1:] or MODELS)]))
