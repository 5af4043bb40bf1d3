"""The fast engine: it computes only what an intervention can change.

Nothing before the edited position changes, nor anything below the edited layer. So the engine
keeps the keys and values of the prompt it read last, and reuses them as far as the next prompt
is the same. Prompts that it was told to expect are read together, as a tree. Variants run on the
tail alone (`batches.py`).
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from os.path import commonprefix

import torch
from torch import Tensor

from judgelab.engine.attention import AttentionMask, KVCache, can_fuse
from judgelab.engine.batches import Budget, Job, run_batch
from judgelab.engine.gradients import scaled_backward
from judgelab.engine.interface import Measure, Reading, Variant
from judgelab.engine.network import Context, Network, step_of
from judgelab.engine.persistent import unmarked
from judgelab.engine.prefixes import Prefixes
from judgelab.engine.tree import Tree, TreeReading
from judgelab.judges.devices import to_device, widened
from judgelab.judges.interventions import PARTS
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Readout

CHUNK = 512
"""Tokens of a prompt that a CPU reads at once. A GPU takes eight times as many, if they fit."""


class Replay:
    def __init__(self, judge: Judge, budget: int | None = None, wide: bool = False) -> None:
        """`budget` is the working memory of one batch, in bytes.

        With `wide`, a judge of 16 bits computes in float32, and widens one matrix at a time.
        """
        self.network = Network(judge)
        self.budget = Budget(judge.model, budget)
        self.answers = self.network.answers
        self._wide = wide
        self._prefixes = None if wide else Prefixes.of(judge)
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
        return self.network.persistent.marked(ids) + self.answers.extra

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
        self._ids = ids
        self._path = self._tree.tree.paths[tuple(ids)]
        return self._tree

    @torch.no_grad()
    def decode(self, stream: Tensor) -> Tensor:
        return self.network.decode(stream)

    def shifts(self, ids: list[int], variants: Sequence[Variant], readout: Readout) -> Tensor:
        return self.defer(ids, variants, readout)()

    def defer(
        self, ids: list[int], variants: Sequence[Variant], readout: Readout
    ) -> Callable[[], Tensor]:
        by_start = defaultdict(list)
        last = len(ids) - 1
        ids = self._whole(ids)
        for index, variant in enumerate(variants):
            if variant:
                by_start[min(last, *[i.site.position or 0 for i in variant])].append(index)
        tree = self._covering(ids, min(by_start, default=last))
        logits = tree.logits[self._path[-1]]
        order = []
        found = list[Tensor]()
        count = len(variants)
        for start, indices in by_start.items():
            indices.sort(key=lambda index: min(map(step_of, variants[index])))
            found.append(torch.empty(0))
            done = partial(found.__setitem__, len(found) - 1)
            self._waiting.append(
                Job(self._path, start, [variants[n] for n in indices], readout, done)
            )
            order += indices

        def shifts() -> Tensor:
            while not all(map(len, found)):
                self._run_next()
            table = torch.zeros(count, found[0].shape[1] if found else len(readout.values(logits)))
            if found:
                table[order] = torch.cat(found).cpu()
            return table

        return shifts

    def _run_next(self) -> None:
        """Run the first job that waits. If it fails, none is left to fail the next caller."""
        waiting = self._waiting
        self._waiting = []
        done = self.budget.halving(partial(self._run, *waiting))
        self._waiting = [job for job in waiting if job not in done]

    @torch.no_grad()
    def _run(self, job: Job, *others: Job) -> list[Job]:
        """Run a job, with those `others` that have its plan and fit in its batch. Gives them."""
        assert self._tree
        count = len(job.variants)
        rows = max(1, self.budget.tokens(self._keys(self._tree, job)) // job.tail)
        jobs = [job, *islice(filter(job.goes_with, others), max(0, rows // count - 1))]
        batches = -(-count // rows)
        found = defaultdict(list)
        for n in range(batches):
            part = slice(count * n // batches, count * (n + 1) // batches)
            tops = run_batch(self.network, self._tree, jobs, part)
            for each, top in zip(jobs, tops.unbind(1), strict=True):
                values = each.readout.reduce(self.network.logits(top, each.readout.tokens))
                found[each].append(values[1:] - values[0])
        for each in jobs:
            each.done(torch.cat(found[each]))
        return jobs

    def _keys(self, read: TreeReading, job: Job) -> int:
        """For how many keys a token of the job holds its scores, where no fused kernel serves."""
        length = len(job.path)
        blocks = self.network.blocks
        special = any(b.scoring.cap or (b.scoring.window or length) < length for b in blocks)
        if special or not can_fuse(read.stream, blocks[0].head_size):
            return length
        return length - min(job.start, read.tree.trunk)

    @torch.enable_grad()
    def gradients(self, ids: list[int], tokens: list[int] | None, measure: Measure) -> Tensor:
        """Each block runs again just before its backward pass, so one block's graph is held."""
        whole = self._whole(ids)
        network = self.network
        reading = self._covering(whole, 0).reading(whole, 0)
        positions = range(len(whole))
        *streams, top = (stream[None].requires_grad_() for stream in reading.stream)
        context = Context(
            network.rotations(top, positions),
            AttentionMask.of_tail(0, len(whole), top.device),
            network.persistent.places(whole, positions, top.device),
        )
        logits = network.logits(top[0], tokens).cpu()
        outputs = list[Tensor]()

        def keep(step: int, stream: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
            outputs.append(out)
            return stream, out

        def backward(at_logits: Tensor) -> list[Tensor]:
            (above,) = torch.autograd.grad(logits, top, at_logits, retain_graph=True)
            dtype = torch.promote_types(top.dtype, torch.float32)
            at_heads = torch.empty_like(reading.outputs["head"], dtype=dtype)
            for layer, below in reversed(list(enumerate(streams))):
                outputs.clear()
                out = network.run(below, context, range(layer, layer + 1), keep)
                above, gradient = torch.autograd.grad(out, [below, outputs[0]], above)
                at_heads[layer] = gradient[0]
            return [at_heads]

        (gradients,), scale = scaled_backward(logits, measure, backward)
        return gradients[:, : len(ids)].div_(float(scale))

    @torch.no_grad()
    def patterns(self, ids: list[int]) -> Tensor:
        streams = self.read(ids, 0).stream[:-1, None]
        network = self.network
        rotations = network.rotations(streams[0], range(len(ids)))
        mask = AttentionMask.of_tail(len(ids) - 1, len(ids), streams.device)
        weights = []
        for layer, stream in enumerate(streams):
            q, k, _ = network.qkv(layer, stream)
            q, k = map(widened, network.rotated(layer, q, k, rotations[layer]))
            products = torch.einsum("ghs,tgs->ght", q[0, -1].unflatten(0, (k.shape[2], -1)), k[0])
            weights.append(mask.weights(products.flatten(0, 1), network.blocks[layer].scoring))
        return torch.stack(weights).float().cpu()

    @torch.no_grad()
    def blinded(self, ids: list[int], end: int, cuts: list[int]) -> Tensor:
        """The logits when the tokens from `end` on attend to none from a cut up to `end`.

        Each cut runs its own copy of those tokens. Gives [cuts, vocabulary].
        """
        whole = self._whole(ids)
        network = self.network
        device = self.network.model.device
        tree = self._covering(whole, len(ids) - 1)
        size = len(whole) - end
        found = []
        for part in torch.tensor(cuts, device=device).split(max(1, CHUNK // size)):
            tokens = whole[end:] * len(part)
            positions = [*range(end, len(whole))] * len(part)
            keys, queries = (
                to_device(each, device) for each in ([*range(end), *positions], positions)
            )
            copy = torch.arange(len(part), device=device).repeat_interleave(size)
            seen = torch.cat([keys[:end] < part[copy, None], copy[:, None] == copy], 1)
            stream = network.embed(unmarked(tokens), positions)
            context = Context(
                network.rotations(stream, positions),
                AttentionMask((queries[:, None] - keys).masked_fill(~seen, -1)),
                network.persistent.places(tokens, positions, device),
                tree.caches_at(self._path[:end]),
            )
            top = network.run(stream, context, range(len(network.blocks)), lambda _, *both: both)
            found.append(network.logits(top[0].unflatten(0, (len(part), size)), None))
        return torch.cat(found)

    def _read_tree(self, tree: Tree, ids: list[int], start: int) -> TreeReading:
        """Read a tree whose first prompt is `ids`. The others are likely wanted from as far on."""
        reach = self.answers.reach
        blocks = self.network.blocks
        ends = [path[-reach:] for path in tree.paths.values()]
        tails = range(min(start, tree.trunk), len(tree.tokens))
        kept = sorted(set(() if start == len(ids) - reach else tails).union(*ends))
        known = min(kept[0], len(commonprefix([self._ids, ids])))
        caches = [KVCache() for _ in blocks]
        if self._tree and known:
            caches = self._tree.caches_at(self._path[:known])
        self._ids = []
        self._tree = None  # its memory is free for the new one
        if self._prefixes:
            known = self._prefixes.load(ids[: kept[0]], known, caches)
        chunk = CHUNK if self.network.model.device.type == "cpu" else 8 * CHUNK
        size = min(chunk, self.budget.tokens(len(tree.tokens) if blocks[0].scoring.cap else 0))
        nodes = range(known, len(tree.tokens))
        chunks = [
            self._extend(tree, nodes[i : i + size], kept, caches)
            for i in range(0, len(nodes), size)
        ]
        # One part at a time, as a whole prompt's parts take gigabytes.
        *outputs, stream = (torch.cat([chunk.pop(0) for chunk in chunks], 1) for _ in PARTS)
        rows = {node: row for row, node in enumerate(kept)}
        tops = stream[-1][to_device([[rows[node] for node in end] for end in ends], stream.device)]
        decoded = self.network.logits(tops, None)
        logits = {end[-1]: row for end, row in zip(ends, decoded, strict=True)}
        if self._prefixes and kept[0] > known:
            self._prefixes.save(ids, known, caches)
        return TreeReading(tree, rows, outputs, stream, logits, caches)

    def _extend(
        self, tree: Tree, nodes: range, kept: list[int], caches: list[KVCache]
    ) -> list[Tensor]:
        """Run more of a tree. Gives `PARTS` at `kept`; "resid" starts with the embedding."""
        network = self.network
        device = self.network.model.device
        tokens, positions = (of[nodes.start : nodes.stop] for of in (tree.tokens, tree.positions))
        stream = network.embed(unmarked(tokens), positions)
        stream = stream.float() if self._wide else stream
        keep = to_device([node - nodes.start for node in kept if node in nodes], device)
        context = Context(
            network.rotations(stream, positions),
            tree.mask(nodes, device),
            network.persistent.places(tokens, positions, device),
            caches,
            keep,
        )
        outputs = {part: [stream[:, keep]] if part == "resid" else [] for part in PARTS}

        def record(step: int, stream: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
            outputs[PARTS[step % len(PARTS)]].append(out.index_select(1, keep))
            return stream, out

        network.run(stream, context, range(len(network.blocks)), record)
        return [torch.cat(outputs.pop(part)) for part in PARTS]
