"""A model's linear layers, on whichever of torch's two libraries is the faster here."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.judges.devices import processor

ONEDNN_IF_LARGE = torch.backends.mkldnn.is_available() and "AMD" in processor()
"""With AVX2, MKL is the faster on small matrices, and oneDNN from LARGE elements on."""
ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "Intel" not in processor()
)
"""On AMD's processors with AVX-512, oneDNN is up to twice as fast as MKL. On Intel's, MKL is the
faster by up to a third."""
LARGE = 2**22
SLICE = 8192


def _suits(rows: Tensor, weight: Tensor) -> bool:
    plain = rows.is_cpu and rows.dtype == weight.dtype == torch.float32
    # GPT-2's matrices are transposed. On any other layout, oneDNN is a hundred times slower.
    plain = plain and (weight.is_contiguous() or weight.T.is_contiguous())
    faster = ONEDNN or (ONEDNN_IF_LARGE and weight.numel() >= LARGE)
    return faster and plain and rows.numel() > 0


def _by_rows(work: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """oneDNN compiles a kernel for each new number of rows, so large numbers are rounded up."""
    flat = rows.reshape(-1, rows.shape[-1])
    count = len(flat)
    if count > 128 and count % 16:
        flat = torch.cat([flat, flat[: -count % 16]])
    return work(flat)[:count].view(*rows.shape[:-1], -1)


def product(flat: Tensor, weight: Tensor, bias: Tensor | None = None, then: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(flat, weight, bias, then, [], "")


def each_product(rows: Tensor, weights: Tensor) -> Tensor:
    """[n, a, size] by [n, b, size] gives [n, a, b]. It has no gradient."""
    if rows[0].numel() * weights.shape[1] < 2**20 or not _suits(rows, weights[0]):
        return rows @ weights.mT
    out = rows.new_empty(*rows.shape[:2], weights.shape[1])
    for own, flat, weight in zip(out, rows, weights, strict=True):
        own.copy_(product(flat, weight))
    return out


class _Frozen(torch.autograd.Function):
    """oneDNN's product, with a gradient for the rows alone."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _by_rows(lambda flat: product(flat, weight, bias), rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _by_rows(lambda flat: product(flat, ctx.weight.T), gradient), None, None


class Linear(torch.nn.Module):
    """It shares its weights, and computes in the dtype of its input."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, rows: Tensor) -> Tensor:
        weight = self.weight
        bias = self.bias
        if rows.device != weight.device:
            return self.forward(rows.to(weight.device)).to(rows.device)
        if _suits(rows, weight):
            if torch.is_grad_enabled():
                return _Frozen.apply(rows, weight, bias)
            return _by_rows(self.product, rows)
        if rows.dtype == weight.dtype:
            return F.linear(rows, weight, bias)
        # In slices, since a vocabulary's matrix takes gigabytes once it is widened.
        out = torch.cat([F.linear(rows, part.to(rows.dtype)) for part in weight.split(SLICE)], -1)
        return out if bias is None else out + bias

    def product(self, flat: Tensor, then: str = "none") -> Tensor:
        return product(flat, self.weight, self.bias, then)


class _GatedMLP(torch.nn.Module):
    """The SiLU and the gating happen inside oneDNN's products, or else in place."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, rows: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return self.mlp(rows)
        if _suits(rows, self.mlp.up_proj.weight):
            return _by_rows(self._fused, rows)
        gate = F.silu(self.mlp.gate_proj(rows), inplace=True)
        return self.mlp.down_proj(gate.mul_(self.mlp.up_proj(rows)))

    def _fused(self, flat: Tensor) -> Tensor:
        gate = self.mlp.gate_proj.product(flat, "swish")
        up = self.mlp.up_proj
        return self.mlp.down_proj.product(
            torch.ops.mkldnn._linear_pointwise.binary(flat, gate, up.weight, up.bias, "mul")
        )


def fast_linear(module: Any) -> Any:
    """A subclass or a wrapper may compute more than its weights show, and stays as it is."""
    return Linear(module.weight, module.bias) if type(module) is torch.nn.Linear else module


def fast_mlp(module: Any) -> Any:
    """A shallow copy of a gated MLP, which leaves the user's model as it was."""
    mlp = copy.copy(module)
    mlp._modules = {name: fast_linear(child) for name, child in module._modules.items()}
    plain = all(type(part) is Linear for part in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    return _GatedMLP(mlp) if plain and type(mlp.act_fn).__name__.startswith("SiLU") else mlp
