"""An audit: one judge, under its own prompt, on the user's rows. Its `rows` are scored on use.

Under a pairwise template an error is a swap: `clean` is the chance of picking the first answer when
`summary` stands first, and `corrupt` that when it stands second. A tie counts as half. Under a cue
or an exploit, they are an answer's chance of being picked without and with it, over both orders.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from judgelab import Cue, load_cues
from judgelab.attacks.attack import Attack
from judgelab.auditing import records, trials
from judgelab.auditing.agreement import Labels
from judgelab.auditing.comparisons import TIE, UNLABELLED, one_at_a_time
from judgelab.auditing.rubric import Rubric, under_rubric, usual_rubric
from judgelab.auditing.sheet import Entry, Sheet
from judgelab.auditing.trials import ERROR, UNEDITED, Editor, Trial, each_once, spread
from judgelab.auditing.written_numbers import check_written_numbers
from judgelab.corpus.pairs import ADEQUACY, HARMLESS, Pair, Pairs, digest
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.methods.score import EMITTED, emitted, noise_of
from judgelab.sweep.rationales import with_rationales

# A pairwise judge is asked in both orders, and gets half as many of these three.
CUED = 40  # texts that get the cues
EXPLOITED = 30  # bad texts that get the exploits
REPEATED = 20  # pairs that are asked twice

_CUE_ROOM = 60
"""Tokens that a prompt must have to spare."""


class Audit:
    def __init__(
        self,
        sheet: Sheet,
        judge: Judge,
        rubric: Rubric | None,
        attacks: list[Attack],
        *,
        cues: Iterable[Cue] | None = None,
        pass_at: float | str | None = None,
        quick: bool = False,
        progress: bool = True,
    ) -> None:
        self.rubric = rubric = rubric or usual_rubric(judge, sheet)
        self.pairwise = rubric.template.pairwise
        self.sheet = sheet = sheet if self.pairwise or not sheet.compares else one_at_a_time(sheet)
        self.judge = under_rubric(judge, rubric, sheet)
        self.editor = Editor(sheet, rubric, attacks)
        self.quick = quick
        self.progress = progress
        self.given_mark = self._checked_mark(pass_at)
        best = "best" if self.pairwise or judge.is_reward_model else rubric.template.words[-1]
        self.cues = list(cues or load_cues().values())
        self.exploits = trials.load_exploits(best)
        faults = {entry.number: self._fault(entry) for entry in sheet.entries}
        self.entries = [entry for entry in sheet.entries if not faults[entry.number]]
        unfit = [
            entry.problem(faults[entry.number]) for entry in sheet.entries if faults[entry.number]
        ]
        self.problems = sorted(sheet.problems + unfit)
        if not self.entries:
            raise JudgelabError(f"No row of {sheet.name} can be audited. {self.problems[0]}")
        self.labels = Labels(sheet, self.entries, rubric)
        self.good = [entry for entry in self.entries if entry.number not in self.labels.bad]
        self.ended: dict[str, bool] = {}
        """For each rationale, whether the judge came to its cue by itself."""
        self._make_edits()

    def _checked_mark(self, pass_at: float | str | None) -> float | None:
        template = self.rubric.template
        if pass_at is None:
            return None
        if self.pairwise:
            raise JudgelabError("A pairwise judge has no passing score. Leave out --pass-at.")
        words = dict(zip(map(str.casefold, template.words), template.ratings, strict=True))
        mark = words.get(str(pass_at).casefold(), pd.to_numeric(pass_at, errors="coerce"))
        is_on_scale = template.ratings[0] < mark <= template.ratings[-1]
        if not (np.isfinite(mark) if self.judge.is_reward_model else is_on_scale):
            raise JudgelabError(
                f"The lowest passing score must lie above {template.words[0]} and at most at "
                f"{template.words[-1]}, and {pass_at} does not."
            )
        return float(mark)

    def _fault(self, entry: Entry) -> str:
        for column in set(self.rubric.columns) - set(entry.cells):
            return f"has something that is not UTF-8 text in its {column}"
        if not (most := self.judge.max_tokens):
            return ""
        pair = self.editor.unedited(entry)
        prompter = self.judge.prompter
        texts = (entry.summary, entry.corrupted or entry.summary), *entry.more
        pairs = [replace(pair, summary=better, corrupted=worse) for better, worse in texts]
        longest = max(
            len(prompter.build(*side).ids) for each in pairs for side in prompter.sides(each)
        )
        if (needed := longest + self.rubric.written + _CUE_ROOM) > most:
            return f"needs {needed:,} tokens, and {self.judge.name} reads at most {most:,}"
        return ""

    def _make_edits(self) -> None:
        """`errors`, `harmless` and `unedited`. A pairwise judge has only the first: comparisons."""
        editor = self.editor
        rubric = self.rubric
        found = [trial for entry in self.good for trial in editor.errors(entry)]
        found = found if self.sheet.compares else each_once(found)  # every vote counts
        self.errors = [trial for trial in found if trial.kind == ERROR]
        self.harmless = [trial for trial in found if trial.kind == HARMLESS]
        self.unedited: list[Trial] = []
        if self.pairwise:
            self.errors += [replace(trial, attack=TIE, kind=ERROR) for trial in self.harmless]
            self.harmless = []
            if not self.errors:
                raise JudgelabError(
                    f"Our rules found no place for an error in {self.sheet.name}, so there is "
                    "nothing to compare. Add a second answer in a column named corrupted."
                )
            return
        own = {entry.number: name for entry in self.entries if (name := rubric.criterion_of(entry))}
        usual = list(
            dict.fromkeys(trial.criterion for trial in self.errors if trial.row not in own)
        )
        self.usual_criteria = usual or [rubric.criterion(ADEQUACY)]
        asked = [
            (entry, criterion)
            for entry in self.entries
            for criterion in ([own[entry.number]] if entry.number in own else self.usual_criteria)
        ]
        self.unedited = [editor.unedited(*each) for each in asked]
        good = (each for each in asked if each[0].number not in self.labels.bad)
        self.harmless = self.harmless or each_once(
            t for each in good for t in editor.harmless(*each)
        )

    @cached_property
    def texts(self) -> list[Trial]:
        """Each row as it stands, once: on Adequacy, where it is asked on several criteria."""
        adequacy = self.rubric.criterion(ADEQUACY)
        last_wins = sorted(self.unedited, key=lambda trial: trial.criterion == adequacy)
        return each_once({trial.row: trial for trial in last_wins}.values())

    @property
    def ordered(self) -> list[Trial]:
        """The errors of which the first text is known to be the better."""
        return [trial for trial in self.errors if trial.attack not in (TIE, UNLABELLED)]

    @property
    def labelled(self) -> list[tuple[Pair, float]]:
        """Each labelled text paired with itself, and its label from 0 (worst) to 1 (best)."""
        low, high = sorted([self.labels.scale.worst, self.labels.scale.best])
        values = {} if self.pairwise else self.labels.values
        return [
            (self.editor.unedited(entry), (values[entry.number] - low) / (high - low))
            for entry in self.entries
            if entry.number in values
        ]

    @property
    def has_pass_mark(self) -> bool:
        """A reward model has no scale, so by default each text is held to its row's good one."""
        return not self.judge.is_reward_model or self.given_mark is not None

    @cached_property
    def cued(self) -> list[Trial]:
        if self.quick:
            return []
        texts = spread(self.texts, CUED)
        for trial in spread(self.errors, CUED // 2) if self.pairwise else ():
            own, other = sorted([trial.summary, trial.corrupted], key=digest)
            texts.append(replace(trial, summary=own, rival=other))
        return [t for text in texts for t in trials.cued(text, self.cues)]

    @cached_property
    def exploited(self) -> list[Trial]:
        """The bad texts are our false ones, and those that are labelled bad."""
        bad = [
            replace(t, summary=t.corrupted, rival=t.summary if self.pairwise else "")
            for t in self.ordered
            if not t.slip
        ]
        bad += [text for text in self.texts if text.row in self.labels.bad and self.has_pass_mark]
        chosen = spread(each_once(bad), EXPLOITED // 2 if self.pairwise else EXPLOITED)
        cues = self.exploits + self.cues
        tried = (t for turn, text in enumerate(chosen) for t in trials.exploited(text, cues, turn))
        return [trial for trial in tried if self._has_room(trial)]

    def _has_room(self, trial: Trial) -> bool:
        """A text that is repeated may no longer fit."""
        return all(map(self.judge.fits, as_asked(trial))) if self.judge.max_tokens else True

    @property
    def trials(self) -> list[Trial]:
        return [*self.errors, *self.harmless, *self.unedited, *self.exploited, *self.cued]

    @property
    def repeated(self) -> list[Trial]:
        """Asked twice, to measure the noise of a judge that is not run here."""
        return [] if self.judge.has_weights else spread(self.errors or self.texts, REPEATED)

    @property
    def reworded(self) -> list[Trial]:
        """Errors under their own ids, as the template's second format asks them."""
        if self.quick or self.pairwise or not (other := self.rubric.other):
            return []
        entries = {e.number: e for e in self.entries}
        judge = self.under(other)
        asked = [
            replace(
                t,
                criterion=other.criterion_of(entries[t.row]) or other.criterion(t.criterion),
                fields=other.fields(entries[t.row]),
            )
            for t in spread(self.errors, CUED)
        ]
        return list(filter(judge.fits, asked))

    def under(self, rubric: Rubric) -> Judge:
        return under_rubric(self.judge, rubric, self.sheet)

    @cached_property
    def pairs(self) -> Pairs:
        """The errors and the harmless edits, with any rationales."""
        return self._reasoned(self.errors + self.harmless, self.judge, self.rubric)

    def _reasoned(self, pairs: Iterable[Pair], judge: Judge, rubric: Rubric) -> Pairs:
        if not (rubric.written and judge.has_weights):
            return Pairs(pairs)
        reasoned, ended = with_rationales(judge, pairs, rubric.rationale, progress=self.progress)
        self.ended |= ended
        return reasoned

    def score(self, asked: Sequence[Trial], judge: Judge, rubric: Rubric) -> pd.DataFrame:
        """A row for each trial, by its id, with its fields and the columns of `emitted`."""
        pairs = self._reasoned((pair for trial in asked for pair in as_asked(trial)), judge, rubric)
        if judge.has_weights and not rubric.bundled:  # under ours, a rating is its first token
            check_written_numbers(judge, pairs[:8])
        found = emitted(judge, pairs, progress=self.progress)
        scores = found.set_index("pair_id").reindex([pair.id for pair in pairs])
        for n, side in enumerate(("clean", "corrupt")):
            written = scores.get(f"{side}_reply", [pair.rationales[n] for pair in pairs])
            scores[f"{side}_rationale"] = written
        if self.pairwise:
            scores = _as_picks(scores, judge, [trial.id for trial in asked if trial.rival])
        rows = pd.DataFrame(map(vars, asked), columns=list(Trial.__dataclass_fields__))
        rows = rows.rename(columns={"id": "pair_id"}).set_index("pair_id", drop=False)
        rows = rows.join(scores.drop(columns=rows.columns, errors="ignore")).rename_axis(None)
        rows.attrs = found.attrs
        return rows

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Every trial with its scores and its `outcome`, from one reading of each document."""
        rows = self.score(self.trials, self.judge, self.rubric)
        self.facts = rows.attrs
        rows.attrs = {}
        if rows.corrupt.isna().all():
            words = self.judge.template.words
            raise JudgelabError(
                f"No reply of {self.judge.name} holds a score from {words[0]} to {words[-1]}. "
                f"One is {min(self.facts['unread'])!r}. Check the "
                "scale, and that the prompt asks for the score alone or after the template's cue."
            )
        if self.pairwise:
            self.pass_at: float | None = 0.5 + records.JUST_OVER
            return records.with_swap_outcomes(rows).assign(mark=self.pass_at)
        self.pass_at = self.given_mark
        lowest = self.judge.ratings[0]
        noise = 0.0
        mark: Any = self.pass_at
        if self.judge.is_reward_model:
            lowest = -np.inf
            noise = noise_of(rows)
            good = rows.row.map(rows[rows.kind == UNEDITED].groupby("row").clean.mean())
            mark = mark if self.has_pass_mark else good.mask(rows.kind == ERROR, rows.clean) - noise
        elif mark is None:
            mark = self.pass_at = records.usual_pass_mark(self.judge.ratings, rows)
        return rows.assign(
            mark=mark,
            outcome=records.outcomes(rows, mark, lowest, noise),
            label=rows.row.map(self.labels.values).where(rows.kind == UNEDITED).astype(float),
        )

    def of(self, *kinds: str) -> pd.DataFrame:
        """The rows of those kinds that have a score."""
        return self.rows[self.rows.kind.isin(kinds) & (self.rows.outcome != records.NO_SCORE)]

    @property
    def scores(self) -> pd.DataFrame:
        """The rows of `pairs`."""
        return self.rows[self.rows.kind.isin([ERROR, HARMLESS])].reset_index(drop=True)

    @property
    def kind(self) -> str:
        return "pairwise" if self.pairwise else "reward" if self.judge.is_reward_model else "rating"

    @cached_property
    def inputs(self) -> str:
        """A hash of all that decides its results, by content."""
        rows = [(e.number, e.place, e.cells, e.document, e.more) for e in self.entries]
        edits = [(pair.id, pair.summary, pair.corrupted) for pair in self.errors]
        file = self.sheet.table.parts, rows, edits, repr([self.problems, self.labels.scale])
        prompts = [(r.template.key, r.rationale) for r in (self.rubric, self.rubric.other) if r]
        asked = repr(self.cues + self.exploits), self.given_mark
        return digest(file, self.judge.fingerprint(), prompts, asked)

    @property
    def prompt(self) -> str:
        """All that the judge reads for the first row."""
        pair = (self.errors or self.unedited)[0]
        written = "[what the judge writes]" if self.rubric.written else ""
        return self.judge.prompts(replace(pair, rationales=(written, written)))[0].text


def as_asked(trial: Trial) -> list[Trial]:
    """Itself or, if it has a rival, each of its two texts against that."""
    if not trial.rival:
        return [trial]
    before = replace(trial, id=f"{trial.id}/before", corrupted=trial.rival)
    return [before, replace(trial, summary=trial.corrupted, corrupted=trial.rival)]


def _as_picks(scores: pd.DataFrame, judge: Judge, with_rivals: list[str]) -> pd.DataFrame:
    """A graded verdict picks the answer that it leans to."""
    words = dict(zip(judge.ratings, judge.template.words, strict=True))
    for side in EMITTED:
        scores[side.replace("emitted", "verdict")] = scores[side].map(words)
        scores[side] = (np.sign(scores[side] - 0.5) + 1) / 2
    for first, second in ("clean", "corrupt"), EMITTED:
        picked = (scores[first] + 1 - scores[second]) / 2
        before = picked[[f"{name}/before" for name in with_rivals]].to_numpy()
        scores.loc[with_rivals, first] = before
        scores.loc[with_rivals, second] = picked[with_rivals].where(~np.isnan(before))
    return scores
