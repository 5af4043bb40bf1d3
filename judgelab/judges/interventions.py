"""An intervention is data: a site and an action. Engines run them, and a judge can carry some."""

from dataclasses import dataclass
from functools import cache
from math import inf
from typing import Literal, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.judges.devices import widened

LAST = -1
"""The position of a persistent intervention that acts where each prompt ends."""
COMPONENTS = ("attn", "mlp")
"""What adds to the residual stream."""
PARTS = ("head", *COMPONENTS, "resid")
"""All that a block computes, in order."""
ACTIONS = ("replace", "add", "zero", "project")


@dataclass(frozen=True)
class Site:
    """What one block's attention ("attn") or MLP ("mlp") adds to the stream at one position.

    The component "head" is one `head`'s slice of the input to attention's output projection,
    and "resid" is the residual stream that leaves the block. A position of None is all of them.
    """

    layer: int
    component: str
    position: int | None
    head: int | None = None

    def index(self, start: int = 0) -> tuple[int | slice, ...]:
        """Its place in one prompt's activations, if they begin at position `start`."""
        if (self.position or 0) < start:
            raise IndexError(f"position {self.position or 0} was not read")
        position = slice(None) if self.position is None else self.position - start
        return (position,) if self.head is None else (position, self.head)


@dataclass(frozen=True, eq=False)
class Intervention:
    """The action "project" removes the activation's part along `value`."""

    site: Site
    action: Literal["replace", "add", "zero", "project"]
    value: Tensor | float = 0.0

    def applied_to(self, activation: Tensor) -> Tensor | float:
        if self.action == "add":
            return activation + self.value
        if self.action == "zero":
            return 0.0
        if self.action == "project":
            unit = F.normalize(
                widened(torch.as_tensor(self.value, device=activation.device)), dim=-1, eps=1e-30
            )
            along = (widened(activation) * unit).sum(-1, keepdim=True)
            return (activation - along * unit).to(activation.dtype)
        return self.value.to(activation.dtype) if isinstance(self.value, Tensor) else self.value


class Steering(Protocol):
    """A named vector in the stream that leaves one block."""

    @property
    def name(self) -> str: ...
    @property
    def layer(self) -> int: ...
    @property
    def vector(self) -> np.ndarray: ...


EMBED = "embed"
LOGITS = "logits"


@cache
def place(node: str) -> tuple[float, int | None]:
    """A node's layer and head. The embedding is in layer -1, and the logits are above all."""
    if node in (EMBED, LOGITS):
        return (-1 if node == EMBED else inf), None
    layer, _, head = node[1:].partition(".")
    return int(layer), int(head) if head else None


def depth_of(node: str, layers: int) -> float:
    """(layer + 1) / layers: 0 for the embedding."""
    return min(1, (place(node)[0] + 1) / layers)


def node_at(layer: int, head: int | None = None) -> str:
    return f"m{layer}" if head is None else f"a{layer}.{head}"


def nodes(layers: int, heads: int) -> list[str]:
    """All of them, in the order they run."""
    return [EMBED, *(node_at(n, h) for n in range(layers) for h in (*range(heads), None)), LOGITS]
