"""`tune`: train an adapter so that a model rates clean texts above corrupt ones, or as labelled.

With p the model's probabilities for the ratings, and q the logit of its expected rating as a share
of the scale, the loss of a step is

    cross-entropy of p, against the top of the scale for a clean text, the bottom for a corrupt one,
    and a label's own place on it  +  softplus(q of the corrupt text - q of the clean one)

For a reward model q is its score, and labels are taught as scores from -1 to 1.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab import audit
from judgelab.corpus.pairs import HARMLESS, Pair, Pairs, check_texts, digest, pairs_from
from judgelab.errors import JudgelabError
from judgelab.files import save_json, write_csv
from judgelab.folders import Folder
from judgelab.judges.adapters import FILES, Part
from judgelab.judges.judge import Judge
from judgelab.judges.lora import CHECKPOINT, Losses, Recipe, Teacher, check_memory, fit
from judgelab.judges.packs import Pack
from judgelab.judges.template import Template
from judgelab.judges.tuning import WORK, Trainable
from judgelab.methods.bootstrap import Estimate, mean, share
from judgelab.methods.distil import packed_answers
from judgelab.methods.score import score

FEWEST = 20
FEWEST_DOCUMENTS = 15
MOST_TESTED = 100
BATCH = 4
"""The examples of one step."""
BATCH_TOKENS = 1024
"""A step takes fewer if they would be longer than this together."""
RECORD = "tuning.json"
SCORES = "scores.csv"


@dataclass(frozen=True)
class Example:
    """A pair to put in order or, with a `label` from 0 (worst) to 1 (best), one text."""

    pair: Pair
    label: float | None = None

    def prompts(self, judge: Judge) -> list[list[int]]:
        clean, corrupt = judge.encode(self.pair)
        return [clean, corrupt] if self.label is None else [clean]


def tune(
    judge: str | Path | Judge,
    pairs: str | Path | Iterable[Pair],
    *,
    out: str | Path,
    template: str | Path | Template | None = None,
    layers: Iterable[int] | None = None,
    components: Iterable[str] | None = None,
    steps: int = 100,
    rank: int = 8,
    learning_rate: float = 6e-4,
    seed: int = 0,
    adapter: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    progress: bool = True,
    **file_options: Any,
) -> Judge:
    """Write a PEFT adapter to `out`, and give the tuned judge. A stopped run resumes.

    `pairs` may be a file, which is read as `audit` reads it, with its `columns`, `label_column`,
    `label_scale`, `attacks` and `limit`. `layers` and `components` ("attn", "mlp") confine the
    adapter. A third of the documents is held out, for the accuracy before and after.
    """
    trainable = Trainable.of(judge, adapter, device, dtype)
    outline, target = trainable.outline()
    template = template or (judge.template if isinstance(judge, Judge) else None)
    outline, examples = _examples(outline, pairs, template, file_options)
    part = Part.of(outline.layers, layers, components)
    recipe = Recipe(steps, rank, learning_rate, 10, 0.5, seed, save_every=10, part=part)
    part.linear_layers(outline.model)  # it refuses a part that is empty
    train, test = _split(examples)
    batches = _batches(outline, train, recipe)
    check_memory(outline.model, target, recipe, max(_tokens(outline, each) for each in batches))

    old = trainable.load().with_template(outline.template)
    texts = [(example.prompts(old), example.label) for example in train + test]
    inputs = digest(texts, old.fingerprint(), old.rating_key, repr(recipe))
    folder = Folder(Path(out).expanduser(), inputs, f"a tuning of {old.name}")
    folder.inside(WORK).check([CHECKPOINT, *FILES])
    with folder.check([*FILES, RECORD, SCORES]).alone():
        scores = _scores(old, test, progress).rename(columns=lambda name: f"{name}_before")
        if progress:
            print(f"Training {old.name} in {old.runs_on}.", file=sys.stderr, flush=True)
        fit(old.model, _teacher(old, batches), folder.inside(WORK), recipe, progress=progress)
        tokenizer = old.tokenizer
        del old
        new = trainable.finish(folder, tokenizer).with_template(outline.template)
        scores = scores.join(_scores(new, test, progress).add_suffix("_after"))
        told = _report(folder, test, scores, len(train), recipe)
    if progress:
        print(told)
    return new


def _examples(
    judge: Judge, source: Any, template: Any, options: dict[str, Any]
) -> tuple[Judge, list[Example]]:
    """With the judge under the prompt that they are asked in."""
    if not isinstance(source, str | Path):
        if options:
            raise JudgelabError(f"tune takes no {min(options)!r} with pairs that are loaded.")
        check_texts(pairs := Pairs(source), "Tune")
        usable = (p for p in pairs if p.attack != HARMLESS and p.summary != p.corrupted)
        return judge.with_template(template or judge.template), list(map(Example, usable))
    plan = audit(source, judge, template=template, dry_run=True, any_labels=True, **options).audit
    if plan.rubric.written:
        raise JudgelabError("Tuning needs a judge that answers at once, with no rationale.")
    if plan.problems:
        print(f"Left out: {len(plan.problems):,} of the rows. {plan.problems[0]}", file=sys.stderr)
    labelled = [Example(pair, label) for pair, label in plan.labelled]
    made_by_rule = "corrupted" not in plan.sheet.roles
    wanted = not (labelled and made_by_rule) or options.get("attacks")
    return plan.judge, labelled + (list(map(Example, plan.ordered)) if wanted else [])


def _split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    documents = sorted({example.pair.document_id for example in examples}, key=digest)
    if len(examples) < FEWEST or len(documents) < FEWEST_DOCUMENTS:
        raise JudgelabError(
            f"Tuning needs {FEWEST} pairs or labelled texts from {FEWEST_DOCUMENTS} documents, of "
            f"which a third test it. There are {pairs_from(len(examples), len(documents))}."
        )
    if len(labels := {example.label for example in examples}) == 1 and None not in labels:
        raise JudgelabError("All texts have the same label. Add some that are better or worse.")
    held = set(documents[::3][:MOST_TESTED])
    train = [example for example in examples if example.pair.document_id not in held]
    return train, [example for example in examples if example.pair.document_id in held]


def _tokens(judge: Judge, examples: Sequence[Example]) -> int:
    return Pack(ids for example in examples for ids in example.prompts(judge)).size


def _batches(judge: Judge, examples: list[Example], recipe: Recipe) -> list[list[Example]]:
    """One for each step. A document's examples come together, since they share their start."""

    def in_turn(epoch: int) -> list[Example]:
        return sorted(examples, key=lambda e: digest(recipe.seed, epoch, e.pair.document_id))

    batches: list[list[Example]] = [[]]
    for example in islice((e for epoch in count() for e in in_turn(epoch)), recipe.steps * BATCH):
        last = batches[-1]
        if len(last) == BATCH or (last and _tokens(judge, [*last, example]) > BATCH_TOKENS):
            batches.append([])
        batches[-1].append(example)
    return batches[: recipe.steps]


def _teacher(judge: Judge, batches: list[list[Example]]) -> Teacher:
    ratings = np.array(judge.ratings, float)
    places = (ratings - ratings[0]) / (ratings[-1] - ratings[0])

    def shares(label: float) -> list[float]:
        """A label between two ratings is shared between them."""
        return [np.interp(label, places, row) for row in np.eye(len(places))]

    def teach(step: int, rng: Random) -> tuple[Pack, Losses]:
        prompts = list[list[int]]()
        labels = list[float]()
        cleans = list[int]()
        for example in batches[step]:
            cleans += [len(prompts)] if example.label is None else []
            prompts += example.prompts(judge)
            labels += [1, 0] if example.label is None else [example.label]
        packed, answers_of = packed_answers(judge, prompts)

        def losses(hidden: Tensor, head: Any) -> dict[str, Tensor]:
            answers = answers_of(hidden, head)
            if judge.is_reward_model:
                quality = answers[:, 0]
                alone = sorted({*range(len(labels))} - {*cleans, *(n + 1 for n in cleans)})
                errors = quality - (2 * quality.new_tensor(labels) - 1)
                found = {"rating": errors[alone].square().sum() / max(1, len(alone))}
            else:
                wanted = answers.new_tensor([shares(label) for label in labels])
                found = {"rating": -(wanted * answers[:, :-1]).sum(1).mean()}
                quality = (answers[:, :-1].softmax(-1) @ answers.new_tensor(places)).logit(eps=1e-5)
            if cleans:
                found["order"] = F.softplus(
                    quality[[n + 1 for n in cleans]] - quality[cleans]
                ).mean()
            return found

        return packed, losses

    return teach


def _scores(judge: Judge, examples: list[Example], progress: bool) -> pd.DataFrame:
    """A pair is `right` if it is in order, and a text if it passes or fails as its label does."""
    pairs = [replace(example.pair, id=str(n)) for n, example in enumerate(examples)]
    rows = score(judge, pairs, progress=progress)[["clean", "corrupt"]]
    labels = pd.Series([example.label for example in examples], dtype=float)
    passes = rows.clean > (0 if judge.is_reward_model else judge.template.middle)
    right = (rows.clean > rows.corrupt).where(labels.isna(), passes == (labels > 0.5))
    return rows.assign(right=right.astype(bool))


def _report(
    folder: Folder, test: list[Example], scores: pd.DataFrame, trained: int, recipe: Recipe
) -> str:
    names = ["id", "document_id", "document", "summary", "corrupted"]
    about = [{name: getattr(e.pair, name) for name in names} | {"label": e.label} for e in test]
    table = pd.DataFrame(about).join(scores)
    figures: Mapping[str, Estimate] = {
        "before": share(table, table.right_before),
        "after": share(table, table.right_after),
        "gain": mean(table, table.right_after.astype(float) - table.right_before, ".0%"),
    }
    record: dict[str, Any] = {"format": 1, "trained_on": trained, "held_out": len(test)}
    record |= {"steps": recipe.steps, "rank": recipe.rank, **vars(recipe.part)}
    for name, figure in figures.items():
        record[name] = {"value": figure.value, "low": figure.low, "high": figure.high}
    with folder.writing(RECORD) as draft:
        save_json(draft, record)
    with folder.writing(SCORES) as draft:
        write_csv(table, draft, "utf-8-sig")
    return (
        f"Accuracy on {len(test):,} examples of {table.document_id.nunique():,} held-out "
        f"documents: {figures['before']} before, and {figures['after']} after. "
        f"The gain is {figures['gain']}"
        + ("." if figures["gain"].low > 0 else ", which is not clearly above 0.")
    )


def run_tune(file: Path, judge: str, out: Path, **options: Any) -> None:
    """`judgelab tune`."""
    tune(judge, file, out=out, **{name: v for name, v in options.items() if v is not None})
    print(f"The adapter is in {out}. Use it with --judge {judge} --adapter {out}")
