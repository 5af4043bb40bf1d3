"""A hash of a model as it is now, changes in place included."""

import copy
import math
from typing import Any

import torch
import xxhash

_FRESH: dict[tuple, dict[str, torch.Tensor]] = {}


def settings_of(model: Any) -> str:
    settings = model.config.get_text_config().to_dict().items()
    return repr(sorted(s for s in settings if s[0][0] != "_" and s[0] != "transformers_version"))


def weights_hash(model: Any) -> str:
    """Of the parameters, and of those buffers that the configuration does not account for."""
    parts = [parameter.detach() for parameter in model.parameters()]
    if model.device.type != "cpu":
        parts = [torch.cat([_checksums(part).to(model.device) for part in parts])]
    hashed = xxhash.xxh3_128()
    for part in parts:
        hashed.update(_as_bytes(part))
    fresh = _fresh_buffers(model)
    for name, buffer in model.named_buffers():
        own = buffer.detach().cpu().double()
        usual = fresh.get(name)
        # A GPU's powers differ from a CPU's in the last bit.
        if usual is None or usual.shape != own.shape or not own.allclose(usual, 3e-7, 0):
            hashed.update(name.encode())
            hashed.update(_as_bytes(own))
    return hashed.hexdigest()


def _as_bytes(tensor: torch.Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).cpu().numpy()


def _fresh_buffers(model: Any) -> dict[str, torch.Tensor]:
    """Such as rotary frequencies, as a new model of this configuration has them."""
    from accelerate import init_empty_weights

    if (key := (type(model), settings_of(model), model.dtype)) not in _FRESH:
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            new = type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)
        _FRESH[key] = {name: buffer.double() for name, buffer in new.named_buffers()}
    return _FRESH[key]


def _checksums(weights: torch.Tensor) -> torch.Tensor:
    """The sums of each row's bits and of each column's. To copy weights off a GPU is slow."""
    width = weights.shape[-1] if weights.ndim else 1
    # Weights of 4 bits are packed into one long column.
    rows = weights.reshape(-1, width if width > 1 else math.gcd(weights.numel(), 4096))
    # Two numbers or more share a word, so that no change of signs alone can cancel out.
    whole = rows.shape[1] * rows.dtype.itemsize % 8 == 0 and rows.dtype.itemsize < 8
    bits = rows.contiguous().view(torch.int64 if whole else torch.uint8)
    return torch.cat([bits.sum(1), bits.sum(0)])
