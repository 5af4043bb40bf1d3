"""Weights of 8 or 4 bits, through bitsandbytes."""

import logging
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from judgelab.errors import JudgelabError

# PEFT imports bitsandbytes wherever it is installed, which then asks for kernels that we never use.
logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)

_WHOLE = ["lm_head", "score"]
_FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text")


def check_quantisable(kind: str, config: Any) -> None:
    if not find_spec("bitsandbytes"):
        raise JudgelabError(f"dtype='{kind}' needs bitsandbytes: install judgelab[quantised].")
    if config.get_text_config().model_type not in _FAMILIES:
        raise JudgelabError(f"dtype='{kind}' takes models of type {', '.join(_FAMILIES)}.")


def settings_for(kind: str, computed_in: torch.dtype) -> Any:
    from transformers import BitsAndBytesConfig

    if kind == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=_WHOLE)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=computed_in,
        llm_int8_skip_modules=_WHOLE,
    )


def keep_packing(model: Any) -> None:
    """On some CPUs, a 4-bit layer would repack its weights when it first runs, and round anew."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def keep_beside_packed(model: Any) -> None:
    """Packed weights take no merge. So each of their layers takes its LoRA over from PEFT."""
    for name, layer in list(model.named_modules()) if quantisation_of(model) else ():
        if hasattr(layer, "lora_A") and not (packed := layer.base_layer).weight.is_floating_point():
            down = layer.lora_A["default"].weight
            up = layer.lora_B["default"].weight
            up.data *= layer.scaling["default"]
            count = len(packed._parameters)
            packed.register_parameter(f"down_{count}", down)
            packed.register_parameter(f"up_{count}", up)
            packed.forward = partial(_with_lora, packed.forward, down, up)
            model.set_submodule(name, packed)


def _with_lora(forward: Callable, down: Tensor, up: Tensor, rows: Tensor) -> Tensor:
    out = forward(rows)
    return out + (rows.to(down.dtype) @ down.T @ up.T).to(out.dtype)


def quantisation_of(model: Any) -> str:
    """Its "int8" or "nf4", or "" for weights that are not quantised."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    return "" if settings is None else "int8" if settings.load_in_8bit else "nf4"
