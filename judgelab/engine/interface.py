"""What an engine is asked, and what it answers. An intervention is data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

COMPONENTS = ("attn", "mlp")
"""What adds to the stream."""
PARTS = ("head", *COMPONENTS)
"""All that a block computes, in order."""


@dataclass(frozen=True)
class Site:
    """What one block's attention ("attn") or MLP ("mlp") adds to the stream at one position.

    The component "head" is one `head`'s slice of the input to attention's output projection.
    A position of None is all of them.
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
    site: Site
    action: Literal["replace", "add", "zero"]
    value: Tensor | float = 0.0

    def applied_to(self, activation: Tensor) -> Tensor | float:
        if self.action == "add":
            return activation + self.value
        return self.value if self.action == "replace" else 0.0


Variant = Sequence[Intervention]
"""Interventions that act together in one run."""
Measure = Callable[[Tensor], Tensor]
"""From the rating tokens' logits to one number."""


@dataclass(frozen=True)
class Reading:
    """An untouched run of one prompt, from position `start` on."""

    start: int
    outputs: dict[str, Tensor]
    """By component: [layers, positions, hidden], and for "head" [..., heads, head size]."""
    stream: Tensor
    """The embedding, then each block's output, never normed: [layers + 1, positions, hidden]."""
    logits: Tensor
    """At the last position, in float32: [vocabulary]."""

    def at(self, site: Site) -> Tensor:
        return self.outputs[site.component][site.layer][site.index(self.start)]


class Engine(Protocol):
    def expect(self, prompts: Sequence[list[int]]) -> None:
        """A hint of the prompts that will be read next, in order."""

    def read(self, ids: list[int], start: int) -> Reading:
        """Run the prompt, and keep its activations from position `start` on."""

    def shifts(
        self, ids: list[int], variants: Sequence[Variant], every_token: bool = False
    ) -> Tensor:
        """How far each variant moves the logits of the ratings, or of all: [variants, tokens]."""

    def gradients(self, ids: list[int], measure: Measure) -> Tensor:
        """The measure's gradient at every head: [layers, positions, heads, head size]."""

    def decode(self, stream: Tensor) -> Tensor:
        """The final norm and the unembedding: [..., hidden] to float32 [..., vocabulary]."""
