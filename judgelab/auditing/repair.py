"""`repair`: train a judge's cue and position bias out, and test that on rows it never saw."""

import gc
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from filelock import FileLock, Timeout

from judgelab import load_cues
from judgelab.attacks.attack import Attack
from judgelab.auditing import consistency
from judgelab.auditing.audit import Audit
from judgelab.auditing.command import AnyAudit, begin_audit, usual_judge, with_columns
from judgelab.auditing.compare import Comparison
from judgelab.auditing.comparisons import read_file
from judgelab.auditing.findings import counted
from judgelab.auditing.measures import (
    DETECTION,
    LABELS,
    RIGHT_OF_THE_MEAN,
    SWAY,
    Side,
    unedited,
)
from judgelab.auditing.pages import plain_json, save_page
from judgelab.auditing.probes import attacks_for
from judgelab.auditing.records import kind_of
from judgelab.auditing.rubric import load_rubric
from judgelab.auditing.sheet import Sheet
from judgelab.corpus.columns import NAMES
from judgelab.corpus.pairs import digest
from judgelab.errors import BelowTarget, JudgelabError
from judgelab.files import save_json, write_csv
from judgelab.judges.adapters import check_joinable, join
from judgelab.judges.devices import QUANTISED
from judgelab.judges.judge import Judge
from judgelab.judges.load import adapters_of, find_judge, load_base, load_judge
from judgelab.judges.lora import Recipe, fit
from judgelab.judges.template import Template
from judgelab.study.bootstrap import Estimate, mean
from judgelab.study.prose import say

RECIPE = Recipe(150, learning_rate=4e-4, warmup=10, decay=0.5, save_every=10, autocast=False)
FEWEST, MOST_TESTED = 24, 40
"""Documents in all, and the most that are held out for the test."""
RECORD, WORK = "repair.json", "training"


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
        """What the repair should have kept or bettered, and clearly made worse."""
        kept = DETECTION, LABELS, RIGHT_OF_THE_MEAN, SWAY
        return [name for name in self.comparison.worse if name.startswith(kept)]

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
        told = (
            [f"The repair did harm: {' and '.join(self.harmed)} got worse."] if self.harmed else []
        )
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
    limit: int | None = None,
    attacks: Iterable[Attack | str] | None = None,
    label_column: str | None = None,
    columns: Mapping[str, str] | None = None,
    progress: bool = True,
) -> Repair:
    """Write one PEFT adapter for the judge's base model to `out`, with a before-and-after report.

    It takes `audit`'s file and options. A stopped repair resumes. docs/repair.md has the method.
    """
    if steps is not None and steps < 1:
        raise JudgelabError(f"Train for 1 step or more, not {steps}.")
    sheet = read_file(file, {"label": label_column or "", **(columns or {})}, limit)
    unnamed = [name for name in NAMES["label"] if name in sheet.table.filled]
    if unnamed and "label" not in sheet.roles and not sheet.compares:  # they guard against harm
        sheet = read_file(file, {**(columns or {}), "label": unnamed[0]}, limit)
    train, test = _split(sheet)
    if isinstance(judge, Judge):
        template = template or judge.template
    rubric, biases = load_rubric(template, sheet) if template else None, load_cues(cues).values()
    if rubric and rubric.written:
        raise JudgelabError("A repair needs a judge that answers at once, with no rationale.")
    given = _recipe(judge or usual_judge(sheet, rubric), adapter, device, dtype)
    if given["dtype"] in QUANTISED:
        raise JudgelabError("A repair trains on the whole weights. Use 16 or 32 bits.")
    own, chosen = (
        adapters_of(find_judge(given["name"]), given["adapter"]),
        attacks_for(sheet, attacks),
    )
    for source in own:
        check_joinable(source)
    folder, recipe = Path(out).expanduser(), replace(RECIPE, steps=steps or RECIPE.steps)

    def tell(news: str) -> None:
        if progress:
            print(news, file=sys.stderr, flush=True)

    def tested(judge: Judge) -> AnyAudit:
        held_out = consistency.held_out(biases)
        audit = begin_audit(test, judge, rubric, chosen, progress=progress, cues=held_out)
        if isinstance(audit, Audit):  # a cue may also lift a text that is labelled bad
            audit.side = audit.probes.distinct(audit.entries)[:MOST_TESTED]
        return audit

    with _locked(folder):
        old = load_judge(**given)
        taught = begin_audit(train, old, rubric, chosen, cues=consistency.seen(biases))
        texts = [(entry.document, entry.summary, entry.corrupted) for entry in sheet.entries]
        settings = (
            taught.judge.template.key,
            repr(recipe),
            repr([*biases]),
            [a.name for a in chosen],
        )
        record = {"format": 1, "made_by": digest(texts, old.fingerprint(), settings)}
        _claim(folder, record)
        rubric = taught.rubric
        tell(f"[1/3] Scoring {old.name} on the held-out rows, in {old.runs_on}")
        before, prompts = _measure(tested(old))
        tell(f"[2/3] Training on {counted(len(taught.entries), 'row')}")
        fit(
            old.model,
            consistency.teacher(taught, recipe.steps),
            folder / WORK,
            recipe,
            None,
            progress,
        )
        scope, tokenizer = _scope(train, test, recipe), old.tokenizer
        del old, taught
        gc.collect()
        join(load_base(given["name"], "cpu"), tokenizer, own, folder / WORK, folder)
        tell("[3/3] Scoring the repaired judge")
        new = load_judge(
            given["name"], adapter=folder, device=given["device"], dtype=given["dtype"]
        )
        after, again = _measure(audit := tested(new))
        scores = prompts.rename(columns={"score": "before"}).assign(after=again.score)
        done = Repair(audit.judge, Comparison(before, after, folder), scores)
        _write(done, record | {"file": sheet.name, "judge": before.judge}, scope)
    return done


def _recipe(judge: str | Path | Judge, adapter: Any, device: Any, dtype: Any) -> dict[str, Any]:
    """The arguments of `load_judge`. A loaded judge is loaded anew, so that it stays as it is."""
    if not isinstance(judge, Judge):
        return {"name": judge, "adapter": adapter, "device": device, "dtype": dtype}
    recipe = judge.recipe or {}
    whole = recipe.get("strength") == 1 and recipe["adapter_layers"] is None and not judge.edits
    if not whole or adapter or device or dtype:
        raise JudgelabError(
            "An adapter can repair only a judge as load_judge gives it, whole and unedited. Name "
            "the model and its adapter."
        )
    return {name: recipe[name] for name in ("name", "adapter", "device", "dtype")}


def _split(sheet: Sheet) -> tuple[Sheet, Sheet]:
    """A third of the documents is held out, by a hash of their texts."""
    documents = sorted({entry.document_id for entry in sheet.entries})
    if len(documents) < FEWEST:
        noun = "question" if sheet.noun == "answer" else "document"
        raise JudgelabError(
            f"{sheet.name} has {counted(len(documents), noun)}, and a repair needs {FEWEST}: two "
            "thirds to train on, and the rest to test it. Add rows."
        )
    held = set(documents[::3][:MOST_TESTED])
    train, test = (
        [e for e in sheet.entries if (e.document_id in held) == h] for h in (False, True)
    )
    return replace(sheet, entries=train), replace(sheet, entries=test)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        others = [path for path in folder.glob("*") if path.name != WORK]
        if others and not (folder / RECORD).is_file():
            raise JudgelabError(f"{folder} holds other files. Name a new or empty folder.")
        (folder / WORK).mkdir(parents=True, exist_ok=True)
        with FileLock(folder / WORK / "lock", blocking=False):
            yield
    except Timeout:
        raise JudgelabError(f"Another repair is running in {folder}. Name another.") from None
    except OSError as error:
        raise JudgelabError(f"Cannot write to {folder} ({error}). Name another folder.") from None


def _claim(folder: Path, record: dict) -> None:
    try:
        same = json.loads((folder / RECORD).read_bytes())["made_by"] == record["made_by"]
    except FileNotFoundError:
        same = not (folder / WORK / "checkpoint.pt").exists()
    except (ValueError, LookupError, TypeError):
        same = False
    if not same:
        raise JudgelabError(
            f"{folder} holds a repair of another file, judge or setting. Name another folder."
        )
    save_json(folder / RECORD, record)


def _measure(audit: AnyAudit) -> tuple[Side, pd.DataFrame]:
    """Its records, and each of its prompts with its `score`."""
    judge = audit.judge
    side = Side(judge.name, kind_of(judge), judge.ratings, audit.records(with_cues=True))
    if isinstance(audit, Audit):
        parts = (audit.unedited, audit.ratings), (audit.pairs, audit.scores)
        asked = [*parts, (audit.cued, audit.cue_scores)]
    else:
        asked = [(audit.pairs, audit.scores)]
    rows = [
        (pair.id.partition("/")[0], pair.attack if n else "as given", prompt.text, values[n])
        for pairs, table in asked
        for pair, values in zip(pairs, table[["clean", "corrupt"]].to_numpy(), strict=True)
        for n, prompt in enumerate(judge.prompts(pair))
    ]
    table = pd.DataFrame(rows, columns=["row", "edit", "prompt", "score"])
    if judge.template.pairwise:
        table.loc[table.edit != "as given", "edit"] = "swapped"
    return side, table.drop_duplicates("prompt", ignore_index=True)


def _scope(train: Sheet, test: Sheet, recipe: Recipe) -> str:
    return (
        f"It was trained for {counted(recipe.steps, 'step')} on "
        f"{counted(len(train.entries), 'row')}, with no labels. Every figure is from "
        f"{counted(len(test.entries), 'other row')}, and from wordings of the cues that it was "
        "not trained on."
    )


def _write(done: Repair, record: dict, scope: str) -> None:
    comparison, folder = done.comparison, done.folder
    record |= {"sentences": done.sentences(), "harmed": done.harmed}
    record |= {"shift_removed": done.removed, "uncued_scores_move": done.drift}
    record["measures"] = comparison.table.to_dict("records")
    steps = [
        "Do not use this adapter. Try again with more rows, or with fewer --steps."
        if done.harmed
        else "Load this folder with PEFT, on the base model that adapter_config.json names.",
        "Audit it on another file, by giving judgelab audit this folder as --adapter.",
    ]
    title = f"Repair of {record['judge']} on {record['file']}"
    parts = {"lead": done.sentences(), "names": ("Before", "After"), "steps": steps}
    save_page(folder / "report.html", comparison.page(title, scope, **parts))
    write_csv(done.scores, folder / "scores.csv", "utf-8-sig")
    save_json(folder / RECORD, plain_json(record))


def run_repair(**options: Any) -> None:
    """`judgelab repair`."""
    done = repair(**with_columns(options))
    print(f"{done}\nThe adapter and report.html are in {done.folder}")
    if done.harmed:
        raise BelowTarget(f"After the repair, {' and '.join(done.harmed)} clearly got worse.")
