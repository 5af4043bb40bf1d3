"""`repair`: train a judge against cues, exploits and order, and test that on rows it never saw."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from judgelab import Cue, load_cues
from judgelab.attacks.attack import Attack
from judgelab.auditing import consistency
from judgelab.auditing.audit import Audit
from judgelab.auditing.command import usual_judge
from judgelab.auditing.compare import FEWEST, Comparison
from judgelab.auditing.comparisons import read_file
from judgelab.auditing.measures import SWAY, Side, unedited
from judgelab.auditing.pages import plain_json
from judgelab.auditing.records import as_records
from judgelab.auditing.rubric import load_rubric
from judgelab.auditing.sections.section import REPAIR_NEEDS
from judgelab.auditing.sheet import Sheet
from judgelab.auditing.trials import attacks_for
from judgelab.corpus.pairs import digest
from judgelab.errors import BelowTarget, JudgelabError
from judgelab.files import save_json, write_csv
from judgelab.folders import Folder
from judgelab.judges.adapters import FILES
from judgelab.judges.judge import Judge
from judgelab.judges.lora import CHECKPOINT, Recipe, fit
from judgelab.judges.template import Template
from judgelab.judges.tuning import WORK, Trainable
from judgelab.methods.bootstrap import Estimate, mean
from judgelab.study.prose import counted, say

RECIPE = Recipe(150, learning_rate=4e-4, warmup=10, decay=0.5, save_every=10, autocast=False)
MOST_TESTED = 40
"""Documents."""
OUTPUTS = (*FILES, "report.html", "scores.csv", "repair.json")


@dataclass(frozen=True, repr=False)
class Repair:
    """`folder` holds the adapter, and `judge` is the repaired one, loaded from there."""

    judge: Judge
    comparison: Comparison
    scores: pd.DataFrame
    """Each prompt of the test, with its score `before` and `after`."""

    @property
    def folder(self) -> Path:
        return self.comparison.folder

    @property
    def harmed(self) -> list[str]:
        """What the repair clearly made worse."""
        return self.comparison.worse

    @cached_property
    def removed(self) -> Estimate | None:
        """The share of the cues' mean absolute shift that is gone."""
        sways = (measure for measure in self.comparison.measures if measure.name == SWAY)
        return next((Estimate(1 - m.new.draws / m.old.draws, ".0%") for m in sways), None)

    @cached_property
    def drift(self) -> Estimate | None:
        """How far the scores of texts with no cue have moved, on average."""
        rows = unedited(self.comparison.old, self.comparison.new)
        return mean(rows, (rows.clean - rows.clean_old).abs()) if len(rows) else None

    def sentences(self) -> list[str]:
        told = [self.comparison.doubt] if self.comparison.doubt else []
        if self.harmed:
            told = [f"The repair did harm: it is worse on {'; '.join(self.harmed)}."]
        if self.removed:
            told.append(f"It removes {self.removed} of the shift under cues in new wordings.")
        if self.drift:
            told.append(f"Scores without a cue move by {self.drift} points on average.")
        return [*told, *map(str, self.comparison.measures)]

    def __repr__(self) -> str:
        return "\n".join(self.sentences())

    def _repr_html_(self) -> str:
        return say(repr(self))._repr_html_()


def repair(
    file: str | Path,
    judge: str | Path | Judge | None = None,
    *,
    out: str | Path,
    template: str | Path | Template | None = None,
    adapter: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    cues: str | Path | None = None,
    steps: int | None = None,
    pass_at: float | str | None = None,
    limit: int | None = None,
    attacks: Iterable[Attack | str] | None = None,
    label_column: str | None = None,
    label_scale: str | Sequence | None = None,
    columns: Mapping[str, str] | None = None,
    progress: bool = True,
) -> Repair:
    """Write one PEFT adapter for the judge's base model to `out`, with a before-and-after report.

    It takes `audit`'s file and options. A stopped repair resumes. docs/repair.md has the method.
    """
    recipe = replace(RECIPE, steps=RECIPE.steps if steps is None else steps)
    named = {"label": label_column or "", **(columns or {})}
    sheet = read_file(file, named, limit, label_scale, any_labels=True)  # they guard against harm
    train, test = _split(sheet)
    if isinstance(judge, Judge):
        template = template or judge.template
    rubric = load_rubric(template, sheet) if template else None
    biases = load_cues(cues).values()
    if rubric and rubric.written:
        raise JudgelabError("A repair needs a judge that answers at once, with no rationale.")
    trainable = Trainable.of(judge or usual_judge(sheet, rubric), adapter, device, dtype)
    chosen = attacks_for(sheet, attacks)

    def tell(news: str) -> None:
        if progress:
            print(news, file=sys.stderr, flush=True)

    def begin(rows: Sheet, judge: Judge, part: Callable[[Iterable[Cue]], list[Cue]]) -> Audit:
        audit = Audit(
            rows, judge, rubric, chosen, cues=part(biases), pass_at=pass_at, progress=progress
        )
        audit.exploits = part(audit.exploits)
        return audit

    old = trainable.load()
    taught = begin(train, old, consistency.seen)
    rubric = taught.rubric
    audit = begin(test, old, consistency.held_out)
    record = {"format": 1, "file": sheet.name, "judge": old.name}
    inputs = digest(taught.inputs, audit.inputs, repr(recipe))
    folder = Folder(Path(out).expanduser(), inputs, f"a repair of {old.name} on {sheet.name}")
    folder.inside(WORK).check([CHECKPOINT, *FILES])
    with folder.check(OUTPUTS).alone():
        tell(f"[1/3] Scoring {old.name} on the held-out rows, in {old.runs_on}")
        before, prompts = _measure(audit)
        tell(f"[2/3] Training on {counted(len(taught.entries), 'row')}")
        teacher = consistency.teacher(taught, recipe.steps)
        fit(old.model, teacher, folder.inside(WORK), recipe, progress=progress)
        tokenizer = old.tokenizer
        del old, taught, audit, teacher
        tell("[3/3] Scoring the repaired judge")
        new = trainable.finish(folder, tokenizer)
        after, again = _measure(audit := begin(test, new, consistency.held_out))
        scores = prompts.rename(columns={"score": "before"}).assign(after=again.score)
        done = Repair(audit.judge, Comparison(before, after, folder.path), scores)
        _write(done, folder, record, _scope(train, test, recipe))
    return done


def _split(sheet: Sheet) -> tuple[Sheet, Sheet]:
    """A third of the documents, and at least `FEWEST`, is held out by a hash of their texts."""
    documents = sorted({entry.document_id for entry in sheet.entries})
    if len(documents) < REPAIR_NEEDS:
        noun = "question" if sheet.noun == "answer" else "document"
        raise JudgelabError(
            f"{sheet.name} has {counted(len(documents), noun)}, and a repair needs {REPAIR_NEEDS}: "
            f"{FEWEST} to test it, and the rest to train on. Add rows."
        )
    held = set(
        [*documents[::3], *documents[1::3]][: min(MOST_TESTED, max(FEWEST, len(documents[::3])))]
    )
    train, test = (
        [e for e in sheet.entries if (e.document_id in held) == h] for h in (False, True)
    )
    return replace(sheet, entries=train), replace(sheet, entries=test)


def _measure(audit: Audit) -> tuple[Side, pd.DataFrame]:
    """Its records, and each of its prompts with its `score`."""
    judge = audit.judge
    scored = audit.rows
    side = Side(
        judge.name,
        audit.kind,
        judge.ratings,
        as_records(scored),
        audit.labels.middle,
        audit.pass_at,
    )
    rows = [
        (trial.row, name, prompt.text, score)
        for trial, *scores in zip(audit.trials, scored.clean, scored.corrupt, strict=True)
        for name, prompt, score in zip(
            ("as given", "swapped" if audit.pairwise else trial.attack),
            judge.prompts(trial),
            scores,
            strict=True,
        )
        if not trial.rival
    ]
    table = pd.DataFrame(rows, columns=["row", "edit", "prompt", "score"])
    return side, table.drop_duplicates("prompt", ignore_index=True)


def _scope(train: Sheet, test: Sheet, recipe: Recipe) -> str:
    return (
        f"It was trained for {counted(recipe.steps, 'step')} on "
        f"{counted(len(train.entries), 'row')}, with no labels. Every figure is from "
        f"{counted(len(test.entries), 'other row')}, and from wordings of the cues and "
        "exploits that it was not trained on."
    )


def _write(done: Repair, folder: Folder, record: dict, scope: str) -> None:
    comparison = done.comparison
    record |= {"sentences": done.sentences(), "harmed": done.harmed, "doubt": comparison.doubt}
    record |= {"shift_removed": done.removed, "uncued_scores_move": done.drift}
    record["measures"] = comparison.table.to_dict("records")
    advice = "Load this folder with PEFT, or audit it on another file as --adapter."
    if done.harmed or comparison.doubt:
        advice = "Do not use this adapter yet. Try again with more rows, or with fewer --steps."
    headline, *lead = done.sentences()[: -len(comparison.measures) or None] or [comparison.headline]
    title = f"Repair of {record['judge']} on {record['file']}"
    parts = {"headline": headline, "lead": [*lead, advice], "names": ("Before", "After")}
    with folder.writing("report.html") as draft:
        draft.write_text(comparison.page(title, scope, **parts), encoding="utf-8")
    with folder.writing("scores.csv") as draft:
        write_csv(done.scores, draft, "utf-8-sig")
    with folder.writing("repair.json") as draft:
        save_json(draft, plain_json(record))


def run_repair(**options: Any) -> None:
    """`judgelab repair`."""
    done = repair(**options)
    print(f"{done}\nThe adapter and report.html are in {done.folder}")
    if done.harmed:
        raise BelowTarget(f"After the repair, {' and '.join(done.harmed)} clearly got worse.")
    if done.comparison.doubt:
        raise JudgelabError(f"This is no pass. {done.comparison.doubt} Add rows to the file.")
