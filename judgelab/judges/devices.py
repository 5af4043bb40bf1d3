"""Choose the device and the dtype of a judge, and refuse one that does not fit."""

import gc
import os
import platform
import re
import shutil
import subprocess
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from judgelab.errors import JudgelabError

DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}
QUANTISED = {"int8": 1.0, "nf4": 0.57}
"""The bytes that bitsandbytes takes for a weight. The embeddings stay as they are."""
HEADROOM = 1.1
"""The least memory that a judge needs, as a multiple of its weights."""
LARGE = 3e9
"""Parameters from which a judge takes 16 bits on a GPU, and is too slow for a CPU."""
AUTO = "auto"
"""The usual device and, for a model that is larger than that GPU, the others too."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def find_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    """None if the judge is to choose, as it does for what a quantised one computes in."""
    if dtype is not None and dtype not in (*DTYPES, *DTYPES.values(), *QUANTISED):
        raise JudgelabError(
            f"Unknown dtype {dtype!r}. Use one of {', '.join([*DTYPES, *QUANTISED])}."
        )
    return dtype if isinstance(dtype, torch.dtype) else DTYPES.get(str(dtype))


def find_device(device: str | torch.device | None, parameters: int = 0) -> torch.device:
    """The one named, or else a GPU if PyTorch can use one. If it cannot, that is never silent."""
    if device in (None, AUTO):
        if not (cause := _why_gpu_is_idle()):
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
        told = f"This machine has a GPU that PyTorch cannot use: {cause}."
        if parameters > LARGE:
            raise JudgelabError(
                f"{told} A judge of {parameters / 1e9:.0f}B parameters would take days on the CPU. "
                "Install a build of torch for this driver and card, or name the device 'cpu'."
            )
        warnings.warn(f"{told} The judge runs on the CPU.", stacklevel=1)
        return torch.device("cpu")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError):
        cause = _why_gpu_is_idle() if str(device).startswith("cuda") else ""
        why = f" ({cause})" if cause else ""
        raise JudgelabError(f"PyTorch has no device {device!r} here{why}. Use 'cpu'.") from None
    return torch.device(device)


def _why_gpu_is_idle() -> str:
    """Empty if PyTorch can use a GPU, if there is none, or if the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    if not (torch.cuda.is_available() or _has_gpu()):
        return ""
    if not (torch.version.cuda or torch.cuda.is_available()):
        return f"torch {torch.__version__} is a build for the CPU alone"
    try:
        torch.ones(1, device="cuda").add(1).item()  # an old card has no kernels in a new build
    except (RuntimeError, AssertionError) as error:
        return f"torch {torch.__version__} says: {str(error).splitlines()[0].rstrip('.')}"
    return ""


def _has_gpu() -> bool:
    if not (command := shutil.which("nvidia-smi")):
        return Path("/dev/nvidia0").exists()
    listed = subprocess.run([command, "-L"], capture_output=True, text=True)
    return (listed.returncode == 0 and bool(listed.stdout.strip())) or "mismatch" in listed.stdout


def describe_device(device: torch.device) -> str:
    return (
        f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    )


def hardware(on_cpu: bool = False) -> str:
    """The name of the GPU, if there is one to use, and else that of the processor."""
    if not on_cpu and torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return processor()


def processor() -> str:
    about = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", about.read_text() if about.is_file() else "")
    return found[1] if found else platform.processor() or platform.machine()


def free_memory(device: torch.device) -> int:
    """The bytes that a GPU can still give, what PyTorch holds in reserve included."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return reachable - torch.cuda.memory_allocated(device)


def place(
    source: str, config: Any, device: str | torch.device | None, dtype: str | torch.dtype | None
) -> tuple[torch.device, torch.dtype, bool]:
    """Where and how to load a model, and whether it needs several GPUs.

    Weights that leave the device no room to work are refused.
    """
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    count = outline.num_parameters()
    ends = 2 * outline.get_input_embeddings().weight.numel()
    target = find_device(device, count)
    on_gpu = target.type == "cuda"
    half = torch.bfloat16 if "gemma" in config.model_type else torch.float16  # Gemma overflows it
    chosen = find_dtype(dtype) or (
        half if on_gpu and (count > LARGE or dtype in QUANTISED) else torch.float32
    )
    if on_gpu:
        gc.collect()  # a judge that was let go still holds its memory
    room = free_memory(target) if on_gpu else psutil.virtual_memory().total
    size = count * chosen.itemsize
    if dtype in QUANTISED:
        size = count * QUANTISED[dtype] + ends * chosen.itemsize
    several = on_gpu and HEADROOM * size > room and torch.cuda.device_count() > 1
    if several and device == AUTO:
        room = sum(free_memory(torch.device("cuda", n)) for n in range(torch.cuda.device_count()))
    if HEADROOM * size > room:
        smaller = {dtype_name(half): 2 * count} | {
            k: count * n + 2 * ends for k, n in QUANTISED.items()
        }
        fitting = [f"dtype='{name}', " for name, n in smaller.items() if HEADROOM * n <= room]
        fitting = ["device='auto', "] if several and device != AUTO else fitting
        raise JudgelabError(
            f"{source} does not fit: its weights take {size / 1e9:.0f} GB, and the {target.type} "
            f"has {room / 1e9:.0f} GB{' free' if on_gpu else ''}. "
            f"Use {''.join(fitting[:1])}a larger GPU or a smaller judge."
        )
    return target, chosen, several


def widened(tensor: Tensor) -> Tensor:
    """In float32, unless it is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def precise(tensor: Tensor) -> Tensor:
    """In float64, except on Apple's GPUs, which have none."""
    return tensor.float() if tensor.is_mps else tensor.double()


def to_device(values: Any, device: torch.device) -> Tensor:
    """Whole numbers, or an array, on a device. `torch.tensor` would wait until a GPU is idle."""
    array = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.to(device, non_blocking=device.type == "cuda")
