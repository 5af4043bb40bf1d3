"""Run variants on the tails of prompts that were read.

Each variant joins the batch at its own step as a copy of row 0, which has no intervention and is
the batch's baseline. Prompts whose variants follow one plan stand side by side in every row.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from judgelab.engine.attention import AttentionMask, Tails
from judgelab.engine.interface import Variant
from judgelab.engine.network import Context, Network, step_of
from judgelab.engine.tree import TreeReading
from judgelab.errors import JudgelabError
from judgelab.judges.devices import free_memory, to_device
from judgelab.judges.interventions import PARTS
from judgelab.judges.readout import Readout

Move = tuple[int, str, int | None, int | None]
"""An intervention without its value: the step, the action, the place in the tail, and the head."""


@dataclass(eq=False)
class Job:
    """Variants of the prompt on a `path`, which change nothing before `start`.

    They come in order of joining.
    """

    path: list[int]
    start: int
    variants: list[Variant]
    readout: Readout
    done: Callable[[Tensor], None]
    """Takes their shifts."""

    @property
    def tail(self) -> int:
        return len(self.path) - self.start

    @cached_property
    def plan(self) -> list[list[Move]]:
        start = self.start
        return [
            [
                (
                    step_of(i),
                    i.action,
                    None if (p := i.site.position) is None else p - start,
                    i.site.head,
                )
                for i in variant
            ]
            for variant in self.variants
        ]

    def goes_with(self, other: "Job") -> bool:
        """Whether the two can share a batch. Whole prompts fill one alone."""
        alike = self.tail == other.tail
        return alike and bool(self.start and other.start) and self.plan == other.plan


def run_batch(network: Network, read: TreeReading, jobs: Sequence[Job], part: slice) -> Tensor:
    """The top streams of row 0 and of a `part` of the variants: [rows, jobs, positions, hidden]."""
    tail = jobs[0].tail
    reach = network.answers.reach
    device = read.stream.device
    plans = jobs[0].plan[part]
    variants = [job.variants[part] for job in jobs]
    joins = Counter(min(move[0] for move in plan) for plan in plans)
    due = _schedule(plans, device)
    layers = range(min(joins) // len(PARTS), len(network.blocks))
    nodes = [node for job in jobs for node in job.path[job.start :]]
    stream = read.stream[layers.start, None][:, to_device([read.rows[n] for n in nodes], device)]
    tokens, positions = ([of[n] for n in nodes] for of in (read.tree.tokens, read.tree.positions))
    mask: AttentionMask | Tails = AttentionMask.of_tail(0, tail, device)
    if jobs[0].start:
        prefixes = [job.path[: job.start] for job in jobs]
        mask = Tails(prefixes, tail, stream, network.blocks[0].head_size)
    ends = [column for column in range(len(nodes)) if column % tail >= tail - reach]
    context = Context(
        network.rotations(stream, positions),
        mask,
        network.persistent.places(tokens, positions, device),
        read.caches if jobs[0].start else None,
        to_device(ends, device) if tail > reach else None,
    )

    def apart(tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (len(jobs), tail))

    def intervene(step: int, stream: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        if joining := joins[step]:
            stream, out = (
                torch.cat([t, t[:1].expand(joining, *t.shape[1:])]) for t in (stream, out)
            )
        for group in due[step]:
            group.apply(apart(out if out.ndim == 4 else out[:, :, None]), variants)
        return stream, out

    return apart(network.run(stream, context, layers, intervene))[:, :, -reach:]


@dataclass(frozen=True)
class _Group:
    """Interventions of one step and action, each in a row of its own, which are applied at once.

    A member is the number of a variant, and of an intervention in it.
    """

    members: list[tuple[int, int]]
    place: tuple

    def apply(self, out: Tensor, variants: list[list[Variant]]) -> None:
        """`out` is [rows, jobs, positions, heads, size]."""
        chosen = out[self.place]
        v, i = self.members[0]
        together = variants[0][v][i]
        if together.action != "zero":
            given = (job[v][i].value for v, i in self.members for job in variants)
            values = [torch.as_tensor(x, dtype=out.dtype, device=out.device) for x in given]
            stacked = torch.stack([value.expand(chosen.shape[2:]) for value in values])
            together = replace(together, value=stacked.view(chosen.shape))
        new = together.applied_to(chosen)
        out[self.place] = new if isinstance(new, Tensor) else chosen.fill_(new)


def _schedule(plans: list[list[Move]], device: torch.device) -> dict[int, list[_Group]]:
    """Each step's groups. Those of one variant keep their order."""
    found = defaultdict(list)
    for v, plan in enumerate(plans):
        turns: dict[int, int] = {}
        for i, (step, action, place, head) in enumerate(plan):
            turn = turns[step] = turns.get(step, 0) + 1
            found[step, turn, action, place is None].append((v + 1, place or 0, head or 0, i))
    kinds = sorted(found)
    due = defaultdict(list)
    indices = to_device([entry for kind in kinds for entry in found[kind]], device).T
    for kind, (rows, places, heads, _) in zip(
        kinds, indices.split([len(found[k]) for k in kinds], 1), strict=True
    ):
        cells = rows, slice(None), slice(None) if kind[-1] else places, heads
        due[kind[0]].append(_Group([(row - 1, i) for row, _, _, i in found[kind]], cells))
    return due


Result = TypeVar("Result")


# Bytes of working memory, past which a batch gets no faster.
ON_CPU = 2**27
ON_GPU = 2**32

SMALLEST = 2**20


class Budget:
    """On a GPU it starts from half of the free memory, and is halved whenever that runs out."""

    def __init__(self, model: Any, size: int | None = None) -> None:
        on_gpu = model.device.type == "cuda"
        self.size = size or (min(ON_GPU, free_memory(model.device) // 2) if on_gpu else ON_CPU)
        config = model.config.get_text_config()
        self._heads = config.num_attention_heads
        inner = getattr(config, "intermediate_size", 4 * config.hidden_size)
        self._token = 4 * (inner + config.hidden_size) * model.dtype.itemsize

    def tokens(self, keys: int) -> int:
        """How many fit, if each holds its attention scores for that many keys."""
        return max(1, self.size // (self._token + 16 * self._heads * keys))

    def halving(self, work: Callable[[], Result]) -> Result:
        """Run `work`, which sizes its batches by `tokens`, until it fits."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.size <= SMALLEST:
                    raise
                self.size //= 2


@contextmanager
def within_memory(work: str) -> Iterator[None]:
    """Give the remedy, if the GPU runs out where no batch is left to halve. It decorates too."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise JudgelabError(
            f"The GPU has too little memory for {work}. "
            "Free some, or use 16 bits, shorter documents or a larger GPU."
        ) from None
