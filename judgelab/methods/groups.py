"""Named things to try on every pair, and random controls that the pairs share out among them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from random import Random
from typing import Generic, TypeVar

from judgelab.corpus.pairs import digest
from judgelab.errors import JudgelabError

Member = TypeVar("Member")


@dataclass(frozen=True)
class Groups(Generic[Member]):
    """A pair meets `each` of the controls, drawn by its texts, or with None all of them.

    The mean over pairs then estimates the mean over all controls at a fraction of the cost.
    """

    named: Mapping[Hashable, Member]
    controls: list[Member]
    each: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.named, Mapping) or not self.named:
            raise JudgelabError("Give groups as a dict, such as {'mine': [(0, 1), (2, 3)]}.")
        if self.controls and "random" in self.named:
            raise JudgelabError("The name 'random' is that of the controls. Use another.")
        if self.each is not None and self.each < 1:
            raise JudgelabError(f"each is a number of controls: use 1 or more, not {self.each}.")

    @property
    def members(self) -> list[Member]:
        return [*self.named.values(), *self.controls]

    @property
    def names(self) -> dict[int, Hashable]:
        return dict(enumerate([*self.named, *["random"] * len(self.controls)]))

    @property
    def settings(self) -> dict[str, int]:
        """What decides `met_by`, for the store's key."""
        sharing = self.each is not None and self.each < len(self.controls)
        return {"named": len(self.named), "each": self.each or 0} if sharing else {}

    def met_by(self, *texts: str) -> list[int]:
        """Places in `members`."""
        controls = range(len(self.named), len(self.members))
        count = min(self.each or len(controls), len(controls))
        return [*range(len(self.named)), *sorted(Random(digest(texts)).sample(controls, count))]
