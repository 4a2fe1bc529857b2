"""Architectures of transformers, timm and `torch.nn`, at small sizes and with random weights.

Each is a function that gives the module and its example arguments, at one of two sizes.
"""

import functools
from collections.abc import Callable
from typing import Any

import timm
import torch
import transformers
from torch import nn

Arguments = Callable[[bool], dict[str, Any]]  # from whether they are to have the other size
ARCHITECTURES: dict[str, tuple[Callable[[], nn.Module], Arguments]] = {}
WIDTHS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = {**WIDTHS, "vocab_size": 60, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "use_cache": False}
PAIR = {
    "d_model": 32,
    "vocab_size": 60,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "use_cache": False,
}
for _side in "encoder", "decoder":
    PAIR |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 48}
T5 = {
    "vocab_size": 60,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 2,
    "num_heads": 4,
    "use_cache": False,
}
PATCHES = {**WIDTHS, "image_size": 32, "patch_size": 8}


def ids(other: bool, length: int = 7) -> torch.Tensor:
    return torch.randint(3, 50, (3, length + 4) if other else (2, length))


def text(other: bool) -> dict[str, Any]:
    tokens = ids(other)
    mask = torch.arange(tokens.shape[1]) < tokens.shape[1] - torch.arange(len(tokens))[:, None]
    return {"input_ids": tokens, "attention_mask": mask.long()}


def two_texts(other: bool) -> dict[str, Any]:
    return {**text(other), "decoder_input_ids": ids(other, 5)}


def images(name: str, size: int, other_size: int) -> Arguments:
    return lambda other: {
        name: torch.randn((3, 3, other_size, other_size) if other else (2, 3, size, size))
    }


def sequences(*names: str) -> Arguments:
    return lambda other: {
        x: torch.randn(3 + other, 5 + at + 2 * other, 16) for at, x in enumerate(names)
    }


def speech(other: bool) -> dict[str, Any]:
    return {"input_features": torch.randn(2 + other, 8, 20), "decoder_input_ids": ids(other, 5)}


def from_transformers(name: str, config: dict[str, Any], arguments: Arguments) -> None:
    def make() -> nn.Module:
        kind = getattr(transformers, name)
        return kind(kind.config_class(**config))

    ARCHITECTURES[name] = make, arguments


def from_timm(name: str, size: int = 64, other_size: int = 96, **options: Any) -> None:
    make = functools.partial(timm.create_model, name, num_classes=5, **options)
    ARCHITECTURES[name] = make, images("x", size, other_size)


for _name in (
    "BertModel",
    "BertForMaskedLM",
    "RobertaModel",
    "ElectraModel",
    "AlbertModel",
    "MPNetModel",
):
    from_transformers(_name, TEXT, text)
from_transformers(
    "DistilBertModel",
    {"vocab_size": 60, "dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
    text,
)
from_transformers("DebertaV2Model", TEXT, text)
for _name in "Llama", "Mistral", "Qwen2", "Phi", "Olmo", "Mixtral":
    from_transformers(f"{_name}ForCausalLM", DECODER, text)
for _name in "Gemma", "Gemma2", "Qwen3":
    from_transformers(f"{_name}ForCausalLM", DECODER | {"head_dim": 8}, text)
for _name in "Bloom", "Falcon":
    from_transformers(f"{_name}ForCausalLM", {**TEXT, "use_cache": False}, text)
from_transformers("ModernBertModel", TEXT | {"cls_token_id": 1, "sep_token_id": 2}, text)
from_transformers(
    "XLNetModel", {"vocab_size": 60, "d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 48}, text
)
from_transformers("GPT2LMHeadModel", {**TEXT, "use_cache": False, "n_inner": 48}, text)
from_transformers("GPTNeoXForCausalLM", {**TEXT, "use_cache": False}, text)
from_transformers("OPTForCausalLM", {**TEXT, "use_cache": False, "ffn_dim": 48}, text)
from_transformers("T5ForConditionalGeneration", T5, two_texts)
from_transformers("BartModel", PAIR, two_texts)
from_transformers(
    "WhisperForConditionalGeneration",
    PAIR | {"num_mel_bins": 8, "max_source_positions": 10},
    speech,
)
from_transformers("ViTForImageClassification", PATCHES, images("pixel_values", 32, 32))
from_transformers("Dinov2Model", PATCHES, images("pixel_values", 48, 64))
from_transformers(
    "SwinModel",
    {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4},
    images("pixel_values", 32, 32),
)
from_transformers("CLIPVisionModel", PATCHES, images("pixel_values", 32, 32))
from_transformers(
    "ResNetForImageClassification",
    {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 3]},
    images("pixel_values", 32, 45),
)
from_transformers(
    "ConvNextModel",
    {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 2]},
    images("pixel_values", 32, 48),
)
for _name in (
    "test_resnet",
    "test_efficientnet",
    "test_byobnet",
    "test_convnext",
    "test_nfnet",
    "test_efficientnet_gn",
):
    from_timm(_name)
for _name in "resnet10t", "regnetx_002", "mobilenetv3_small_050", "lcnet_035", "mobilenetv2_035":
    from_timm(_name)
from_timm("test_vit", 48, 80, img_size=64, depth=2, drop_path_rate=0.1)
from_timm("mixer_s32_224", 64, 64, img_size=64)
from_timm(
    "swin_tiny_patch4_window7_224",
    32,
    32,
    img_size=32,
    window_size=4,
    embed_dim=8,
    depths=(2, 2),
    num_heads=(1, 2),
)
ARCHITECTURES |= {
    "nn.Transformer": (
        lambda: nn.Transformer(16, 2, 2, 2, 24, batch_first=True),
        sequences("src", "tgt"),
    ),
    "nn.TransformerEncoderLayer": (
        lambda: nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", norm_first=True),
        sequences("src"),
    ),
    "nn.LSTM": (lambda: nn.LSTM(16, 8, 2, bidirectional=True, dropout=0.1), sequences("input")),
    "nn.GRU": (lambda: nn.GRU(16, 8, batch_first=True), sequences("input")),
    "nn.Sequential": (
        lambda: nn.Sequential(
            *(
                nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
                nn.InstanceNorm2d(8),
                nn.PReLU(),
            ),
            *(nn.AvgPool2d(2), nn.ConvTranspose2d(8, 4, 3, 2), nn.Upsample(scale_factor=2.0)),
        ),
        images("input", 8, 11),
    ),
}
