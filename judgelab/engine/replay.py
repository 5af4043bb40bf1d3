"""The fast engine: it computes only what an intervention can change.

Nothing before the edited position changes, nor anything below the edited layer. So the engine
keeps the keys and values of the prompt it read last, and reuses them as far as the next prompt
is the same. Prompts that it was told to expect are read together, as a tree. Variants run on the
tail alone (`batches.py`).

A lasting edit at the last position makes that token differ from the same one inside a longer
prompt. So it goes by ~id here, and no keys and values are shared between the two.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from os.path import commonprefix

import torch
from torch import Tensor

from judgelab.engine.attention import Memory, Sight, can_fuse
from judgelab.engine.batches import Budget, Job, run_batch
from judgelab.engine.gradients import scaled_backward
from judgelab.engine.interface import Measure, Reading, Variant
from judgelab.engine.prefixes import Prefixes
from judgelab.engine.steps import Steps, step_of
from judgelab.engine.tensors import sent, widened
from judgelab.engine.tree import Tree, TreeReading
from judgelab.judges.interventions import PARTS
from judgelab.judges.judge import Judge

CHUNK = 512
"""Tokens of a prompt that a CPU reads at once. A GPU takes eight times as many, if they fit."""


class Replay:
    def __init__(self, judge: Judge, budget: int | None = None, wide: bool = False) -> None:
        """`budget` is the working memory of one batch, in bytes.

        With `wide`, a judge of 16 bits computes in float32, and widens one matrix at a time.
        """
        self.steps, self.budget = Steps(judge), Budget(judge.model, budget)
        self.blocks, self.answers, self.lasting = (
            self.steps.blocks,
            self.steps.answers,
            self.steps.lasting,
        )
        self._wide, self._prefixes = wide, None if wide else Prefixes.of(judge)
        self._ids: list[int] = []
        """The last prompt, as far as the next may share its keys and values."""
        self._path: list[int] = []
        self._tree: TreeReading | None = None
        self._expected: list[list[int]] = []
        self._waiting: list[Job] = []
        """They run on the last tree, at the latest before the next is read."""

    def expect(self, prompts: Sequence[list[int]]) -> None:
        self._expected = list(map(self._whole, prompts))

    def read(self, ids: list[int], start: int) -> Reading:
        whole = self._whole(ids)
        return self._covering(whole, start).reading(whole, start).up_to(len(ids))

    def _whole(self, ids: list[int]) -> list[int]:
        """What is run for a prompt."""
        return [*ids[:-1], ~ids[-1] if self.lasting.at_last else ids[-1], *self.answers.extra]

    @torch.no_grad()
    def _covering(self, ids: list[int], start: int) -> TreeReading:
        """The last tree, if it kept the prompt from `start` on, and else a new one."""
        covered = self._tree and self._tree.covers(ids, start)
        if expected := ids in self._expected and not (covered and ids == self._ids):
            del self._expected[: self._expected.index(ids) + 1]
        if not (self._tree and covered):
            while self._waiting:
                self._run_next()
            tree = Tree(ids, self._expected if expected and start else ())
            self._tree = self.budget.halving(partial(self._read_tree, tree, ids, start))
        self._ids, self._path = ids, self._tree.tree.paths[tuple(ids)]
        return self._tree

    @torch.no_grad()
    def decode(self, stream: Tensor) -> Tensor:
        return self._logits(stream, None)

    def _logits(self, stream: Tensor, tokens: list[int] | None) -> Tensor:
        logits = self.blocks.logits(stream, tokens)
        if tokens is None:
            ratings = self.answers.tokens
            logits[..., sent(ratings, stream.device)] = self.blocks.logits(stream, ratings)
        return logits

    def shifts(
        self, ids: list[int], variants: Sequence[Variant], every_token: bool = False
    ) -> Tensor:
        return self.defer(ids, variants, every_token)()

    def defer(
        self, ids: list[int], variants: Sequence[Variant], every_token: bool = False
    ) -> Callable[[], Tensor]:
        by_start, last, ids = defaultdict(list), len(ids) - 1, self._whole(ids)
        for index, variant in enumerate(variants):
            if variant:
                by_start[min(last, *[i.site.position or 0 for i in variant])].append(index)
        tree = self._covering(ids, min(by_start, default=last))
        width = len(tree.logits[self._path[-1]] if every_token else self.answers.ids)
        order, found, count = [], list[Tensor](), len(variants)
        for start, indices in by_start.items():
            indices.sort(key=lambda index: min(map(step_of, variants[index])))
            found.append(torch.empty(0))
            done = partial(found.__setitem__, len(found) - 1)
            self._waiting.append(
                Job(self._path, start, [variants[n] for n in indices], every_token, done)
            )
            order += indices

        def shifts() -> Tensor:
            while not all(map(len, found)):
                self._run_next()
            table = torch.zeros(count, width)
            if found:
                table[order] = torch.cat(found).cpu()
            return table

        return shifts

    def _run_next(self) -> None:
        """Run the first job that waits. If it fails, none is left to fail the next caller."""
        waiting, self._waiting = self._waiting, []
        done = self.budget.halving(partial(self._run, *waiting))
        self._waiting = [job for job in waiting if job not in done]

    @torch.no_grad()
    def _run(self, job: Job, *others: Job) -> list[Job]:
        """Run a job, with those `others` that have its plan and fit in its batch. Gives them."""
        assert self._tree
        count = len(job.variants)
        rows = max(1, self.budget.tokens(self._keys(self._tree, job)) // job.tail)
        jobs = [job, *islice(filter(job.goes_with, others), max(0, rows // count - 1))]
        batches, found = -(-count // rows), []
        for n in range(batches):
            part = slice(count * n // batches, count * (n + 1) // batches)
            tops = run_batch(self.steps, self._tree, jobs, part)
            logits = self.answers.logits(self.blocks.logits, tops, job.every_token)
            found.append(logits[1:] - logits[0])
        for each, shifts in zip(jobs, torch.cat(found).unbind(1), strict=True):
            each.done(shifts)
        return jobs

    def _keys(self, read: TreeReading, job: Job) -> int:
        """For how many keys a token of the job holds its scores, where no fused kernel serves."""
        length, layers = len(job.path), range(len(self.blocks.layers))
        narrow = any((self.blocks.window(layer) or length) < length for layer in layers)
        if narrow or not can_fuse(read.stream, self.blocks.size):
            return length
        return length - min(job.start, read.tree.trunk)

    @torch.enable_grad()
    def gradients(self, ids: list[int], measure: Measure) -> Tensor:
        """Each block runs again just before its backward pass, so one block's graph is held."""
        whole, last = self._whole(ids), slice(len(ids) - 1, len(ids))
        reading = self._covering(whole, 0).reading(whole, 0)
        *streams, top = (stream[None].requires_grad_() for stream in reading.stream)
        rotations = self.blocks.rotations(top, range(len(whole)))
        sight = Sight.of_tail(0, len(whole), top.device)
        logits = self.answers.logits(self.blocks.logits, top[0]).cpu()

        def backward(at_logits: Tensor) -> list[Tensor]:
            (above,) = torch.autograd.grad(logits, top, at_logits, retain_graph=True)
            slopes = torch.empty_like(reading.outputs["head"])
            for layer, below in reversed(list(enumerate(streams))):
                heads = self.steps.output(len(PARTS) * layer, below, below, rotations, sight, None)
                fetched = self.blocks.attn(layer, self.lasting(layer, "head", heads, last))
                middle = below + self.lasting(layer, "attn", fetched, last)
                out = middle + self.lasting(layer, "mlp", self.blocks.mlp(layer, middle), last)
                above, slope = torch.autograd.grad(out, [below, heads], above)
                slopes[layer] = slope[0]
            return [slopes]

        (slopes,), scale = scaled_backward(logits, measure, backward)
        return widened(slopes[:, : len(ids)]) / float(scale)

    @torch.no_grad()
    def patterns(self, ids: list[int]) -> Tensor:
        streams = self.read(ids, 0).stream[:-1, None]
        rotations = self.blocks.rotations(streams[0], range(len(ids)))
        sight, weights = Sight.of_tail(len(ids) - 1, len(ids), streams.device), []
        for layer, stream in enumerate(streams):
            q, k, _ = map(widened, self.blocks.projected(layer, stream, rotations[layer]))
            products = torch.einsum("ghs,tgs->ght", q[0, -1].unflatten(0, (k.shape[2], -1)), k[0])
            weights.append(self.blocks.softmax(layer, products.flatten(0, 1), sight))
        return torch.stack(weights).float().cpu()

    def _read_tree(self, tree: Tree, ids: list[int], start: int) -> TreeReading:
        """Read a tree whose first prompt is `ids`. The others are likely wanted from as far on."""
        reach = self.answers.reach
        ends = [path[-reach:] for path in tree.paths.values()]
        tails = range(min(start, tree.trunk), len(tree.tokens))
        kept = sorted(set(() if start == len(ids) - reach else tails).union(*ends))
        known = min(kept[0], len(commonprefix([self._ids, ids])))
        memory = [Memory() for _ in self.blocks.layers]
        if self._tree and known:
            memory = self._tree.memory_at(self._path[:known])
        self._ids, self._tree = [], None  # its memory is free for the new one
        if self._prefixes:
            known = self._prefixes.load(ids[: kept[0]], known, memory)
        on_cpu = self.blocks.model.device.type == "cpu"
        size = min(CHUNK if on_cpu else 8 * CHUNK, self.budget.tokens(0))
        nodes = range(known, len(tree.tokens))
        chunks = [
            self._extend(tree, nodes[i : i + size], kept, memory)
            for i in range(0, len(nodes), size)
        ]
        *outputs, stream = (torch.cat(parts, 1) for parts in zip(*chunks, strict=True))
        rows = {node: row for row, node in enumerate(kept)}
        tops = stream[-1][sent([[rows[node] for node in end] for end in ends], stream.device)]
        decoded = self.answers.logits(self._logits, tops, every_token=True)
        logits = {end[-1]: row for end, row in zip(ends, decoded, strict=True)}
        if self._prefixes and kept[0] > known:
            self._prefixes.save(ids, known, memory)
        return TreeReading(tree, rows, outputs, stream, logits, memory)

    def _extend(
        self, tree: Tree, nodes: range, kept: list[int], memory: list[Memory]
    ) -> list[Tensor]:
        """Run more of a tree. Gives the outputs of each of `PARTS`, then the streams, at `kept`."""
        tokens, device = tree.tokens[nodes.start : nodes.stop], self.blocks.model.device
        stream = self.blocks.embed([max(token, ~token) for token in tokens])
        stream = out = stream.float() if self._wide else stream
        rotations = self.blocks.rotations(stream, tree.positions[nodes.start : nodes.stop])
        sight = self._sight(tree.sight(nodes, device))
        places = [node - nodes.start for node in kept if node in nodes]
        last = [place for place, token in enumerate(tokens) if token < 0]
        keep, ends, top_ends = (sent(x, device) for x in (places, last, [*map(places.index, last)]))
        outputs, streams = [], [stream[:, keep]]
        for step in range(self.steps.count):
            layer, part = divmod(step, len(PARTS))
            if step == self.steps.count - 2:  # no later token sees what the top block writes
                stream, out, ends = stream[:, keep], out[:, keep], top_ends
                keep = torch.arange(len(keep), device=device)
            out = self.steps.output(step, stream, out, rotations, sight, memory[layer])
            outputs.append(out.index_select(1, keep))
            stream, out = self.steps.added(step, stream, out, ends)
            if PARTS[part] == "mlp":
                written, stream = self._leaving(layer, stream, nodes.stop)
                streams.append(written.index_select(1, keep))
        by_part = [outputs[first :: len(PARTS)] for first in range(len(PARTS))]
        return [torch.cat(layers) for layers in (*by_part, streams)]

    def _sight(self, sight: Sight) -> Sight:
        """For `Faulty`, which hides some keys."""
        return sight

    def _leaving(self, layer: int, stream: Tensor, stop: int) -> tuple[Tensor, Tensor]:
        """A block's output at the nodes up to `stop`, and the next one's input. For `Faulty`."""
        return stream, stream
