"""What an engine is asked, and what it answers. An intervention is data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

COMPONENTS = ("attn", "mlp")


@dataclass(frozen=True)
class Site:
    """What one block's attention ("attn") or MLP ("mlp") adds to the stream at one position."""

    layer: int
    component: str
    position: int


@dataclass(frozen=True, eq=False)
class Intervention:
    site: Site
    action: Literal["replace", "add", "zero"]
    value: Tensor | float = 0.0

    def applied_to(self, activation: Tensor) -> Tensor | float:
        return {"replace": self.value, "add": activation + self.value, "zero": 0.0}[self.action]


Variant = Sequence[Intervention]
"""Interventions that act together in one run."""


@dataclass(frozen=True)
class Reading:
    """An untouched run of one prompt, from position `start` on."""

    start: int
    outputs: dict[str, Tensor]
    """By component: [layers, positions, hidden]."""
    stream: Tensor
    """The embedding, then each block's output, never normed: [layers + 1, positions, hidden]."""
    logits: Tensor
    """At the last position, in float32: [vocabulary]."""

    def at(self, site: Site) -> Tensor:
        if site.position < self.start:
            raise IndexError(f"position {site.position} was not read")
        return self.outputs[site.component][site.layer, site.position - self.start]


class Engine(Protocol):
    def read(self, ids: list[int], start: int) -> Reading:
        """Run the prompt, and keep its activations from position `start` on."""

    def shifts(self, ids: list[int], variants: Sequence[Variant]) -> Tensor:
        """How far each variant moves the rating tokens' logits: [variants, ratings]."""

    def decode(self, stream: Tensor) -> Tensor:
        """The final norm and the unembedding: [..., hidden] to float32 [..., vocabulary]."""
