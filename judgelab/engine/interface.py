"""What an engine is asked, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from judgelab.judges.interventions import Intervention, Site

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
    """At the last position, in float32: [vocabulary], and one more for a rating of two tokens."""

    def up_to(self, stop: int) -> "Reading":
        """Without the positions from `stop` on."""
        kept = slice(stop - self.start)
        outputs = {part: values[:, kept] for part, values in self.outputs.items()}
        return Reading(self.start, outputs, self.stream[:, kept], self.logits)

    def at(self, site: Site) -> Tensor:
        return self.outputs[site.component][site.layer][site.index(self.start)]


class Engine(Protocol):
    """It applies the judge's lasting edits, after a site's output is read or intervened on."""

    def expect(self, prompts: Sequence[list[int]]) -> None:
        """A hint of the prompts that will be read next, in order."""

    def read(self, ids: list[int], start: int) -> Reading:
        """Run the prompt, and keep its activations from position `start` on."""

    def shifts(
        self, ids: list[int], variants: Sequence[Variant], every_token: bool = False
    ) -> Tensor:
        """How far each variant moves the logits of the ratings, or of all: [variants, tokens]."""

    def defer(
        self, ids: list[int], variants: Sequence[Variant], every_token: bool = False
    ) -> Callable[[], Tensor]:
        """`shifts`, to be called later. Prompts that wait together may share their batches."""

    def gradients(self, ids: list[int], measure: Measure) -> Tensor:
        """The measure's gradient at every head: [layers, positions, heads, head size]."""

    def patterns(self, ids: list[int]) -> Tensor:
        """The last position's attention weights: [layers, heads, positions]."""

    def decode(self, stream: Tensor) -> Tensor:
        """The final norm and the unembedding: [..., hidden] to float32 [..., vocabulary]."""
