"""Two conversions that every part of the engine needs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """In float32, unless it is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def sent(values: Any, device: torch.device) -> Tensor:
    """Whole numbers, or an array, on a device. `torch.tensor` would wait until a GPU is idle."""
    array = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
    return torch.from_numpy(np.ascontiguousarray(array)).to(
        device, non_blocking=device.type == "cuda"
    )
