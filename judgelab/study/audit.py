"""An audit: one judge, under its own prompt, on the user's rows. Each table is computed on use."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import pandas as pd

from judgelab.corpus.attacks import Attack
from judgelab.corpus.cues import load_cues
from judgelab.corpus.pairs import ADEQUACY, HARMLESS, Pair, Pairs, digest
from judgelab.corpus.sheet import Entry, Problem, Sheet
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.probes import Probes, attacks_for, row_of
from judgelab.judges.rubric import Rubric, other_rubric
from judgelab.methods.alignment import anchors
from judgelab.methods.emitted import DETECTED, emitted
from judgelab.methods.rationale import with_rationales
from judgelab.methods.trace import trace
from judgelab.study.misses import diagnose_misses

SIDE_ROWS = 40
"""Rows that get the cues and the second format."""
TRACED = 40
"""Detected errors that are traced at the last position."""
WIDTH, WINDOW_COST = 3, 800
"""Positions from each edited token, and the most patched positions times tokens after them."""
_CUE_ROOM = 40
"""Tokens that a prompt must have to spare."""


class Audit:
    def __init__(
        self,
        sheet: Sheet,
        judge: Judge,
        rubric: Rubric,
        attacks: Iterable[Attack | str] | None = None,
        quick: bool = False,
        progress: bool = True,
    ) -> None:
        self.sheet, self.rubric, self.quick, self.progress = sheet, rubric, quick, progress
        self.judge = judge.with_template(rubric.template)
        self.probes = Probes(sheet, rubric, attacks_for(sheet, attacks))
        self.problems: list[Problem] = list(sheet.problems)
        self.entries: list[Entry] = []
        self.ended: dict[str, bool] = {}
        """For each rationale, whether the judge came to its cue by itself."""
        for entry in sheet.entries:
            if cause := self._too_long(entry):
                self.problems.append(entry.problem(cause))
            else:
                self.entries.append(entry)
        self.problems.sort()
        if not self.entries:
            raise JudgelabError(f"No row of {sheet.name} can be audited. {self.problems[0]}")
        self.texts = self.probes.distinct(self.entries)
        rows = self.entries if "corrupted" in sheet.roles else self.texts
        found = Pairs(pair for entry in rows for pair in self.probes.errors(entry))
        self.errors = found.where(lambda pair: pair.attack != HARMLESS)
        usual = [rubric.criterion(ADEQUACY)]
        self.criteria = list(dict.fromkeys(pair.criterion for pair in self.errors)) or usual
        self.harmless = found.where(lambda pair: pair.attack == HARMLESS) or Pairs(
            pair for e in self.texts for c in self.criteria for pair in self.probes.harmless(e, c)
        )
        self.side = sorted(self.texts, key=lambda e: digest(e.document, e.summary))[:SIDE_ROWS]

    def _too_long(self, entry: Entry) -> str:
        pair, most = self.probes.unedited(entry, ADEQUACY), self.judge.max_tokens
        text = max(entry.summary, entry.corrupted, key=len)
        prompt = self.judge.prompter.build(entry.document, text, pair.criterion, pair.fields)
        needed = len(prompt.ids) + self.rubric.rationale + _CUE_ROOM
        if most and needed > most:
            return f"needs {needed:,} tokens, and {self.judge.name} reads at most {most:,}"
        return ""

    @property
    def scope(self) -> str:
        roles = self.sheet.roles.items()
        read = [f"{name} as the {self.sheet.noun if r == 'summary' else r}" for r, name in roles]
        later = f", and {self.sheet.unread:,} more lie past the limit" * bool(self.sheet.unread)
        return f"Rows audited: {len(self.entries):,}{later}. Columns: {', '.join(read)}."

    @property
    def cautions(self) -> list[str]:
        """What is doubtful in the prompt."""
        found = []
        if self.judge.tokenizer.chat_template and not self.judge.template.chat:
            found.append("The judge has a chat format. To use it, put chat = true in the template.")
        if not re.search("{(document}|column:)", self.rubric.text):
            found.append(
                f"The prompt holds the {self.sheet.noun} alone, with nothing to check it by."
            )
        return found

    @property
    def prompt(self) -> str:
        """All that the judge reads for the first row."""
        pair, prompter = (
            self.probes.unedited(self.entries[0], self.criteria[0]),
            self.judge.prompter,
        )
        rationale = "[the judge's rationale]" * bool(self.rubric.rationale)
        return prompter.build(
            pair.document, pair.summary, pair.criterion, pair.fields, rationale
        ).text

    def _reasoned(self, pairs: Iterable[Pair], rubric: Rubric) -> Pairs:
        if not rubric.rationale:
            return Pairs(pairs)
        judge = self.judge.with_template(rubric.template)
        reasoned, ended = with_rationales(judge, pairs, rubric.rationale, progress=self.progress)
        self.ended |= ended
        return reasoned

    @cached_property
    def pairs(self) -> Pairs:
        """The errors and the harmless edits, with any rationales."""
        return self._reasoned(self.errors + self.harmless, self.rubric)

    @cached_property
    def unedited(self) -> Pairs:
        return Pairs(self.probes.unedited(e, c) for e in self.entries for c in self.criteria)

    @cached_property
    def scored(self) -> pd.DataFrame:
        """`pairs` and then `unedited`, in one sweep, which reads each document once."""
        pairs = self.pairs + self._reasoned(self.unedited, self.rubric)
        table = emitted(self.judge, pairs, progress=self.progress)
        return table.assign(row=table.pair_id.map(row_of))

    @property
    def scores(self) -> pd.DataFrame:
        """The table of `emitted` for `pairs`, with each one's `row`."""
        return self.scored[: len(self.pairs)]

    @property
    def ratings(self) -> pd.DataFrame:
        """The same for each row as it stands, on each criterion."""
        return self.scored[len(self.pairs) :].reset_index(drop=True)

    @cached_property
    def other(self) -> Rubric:
        return other_rubric(self.rubric, self.sheet, self.criteria)

    @cached_property
    def other_pairs(self) -> Pairs:
        """The errors of the side rows, under their own ids, as the second format asks them."""
        chosen = {(entry.document, entry.summary) for entry in self.side}
        entries, judge = (
            {e.number: e for e in self.entries},
            self.judge.with_template(self.other.template),
        )
        return Pairs(
            replace(
                p,
                criterion=self.other.criterion(p.criterion),
                fields=self.other.fields(entries[row_of(p.id)]),
            )
            for p in self.errors
            if (p.document, p.summary) in chosen
        ).where(judge.fits)

    @cached_property
    def other_scores(self) -> pd.DataFrame:
        judge = self.judge.with_template(self.other.template)
        return emitted(judge, self._reasoned(self.other_pairs, self.other), progress=self.progress)

    @cached_property
    def cued(self) -> Pairs:
        cues, usual = load_cues().values(), self.rubric.criterion(ADEQUACY)
        criterion = usual if usual in self.criteria else self.criteria[0]
        return Pairs(pair for e in self.side for pair in self.probes.cued(e, cues, criterion))

    @cached_property
    def cue_scores(self) -> pd.DataFrame:
        """With the `change` in the expected rating, and the same `beyond` its neutral note's."""
        table = emitted(self.judge, self._reasoned(self.cued, self.rubric), progress=self.progress)
        change = pd.Series((table.corrupt - table.clean).to_numpy(), table.pair_id)
        notes = [f"{row_of(pair.id)}/{vars(pair)['control']}" for pair in self.cued]
        return table.assign(
            polarity=[vars(pair)["polarity"] for pair in self.cued],
            change=change.to_numpy(),
            beyond=change.to_numpy() - change.reindex(notes).to_numpy(),
        )

    @cached_property
    def diagnoses(self) -> pd.DataFrame:
        return diagnose_misses(self.judge, self.pairs, self.scores, self.progress)

    def window(self, pairs: Sequence[Pair]) -> Pairs:
        """Those that fit the budget, in an order that their texts decide."""
        chosen, left = [], WINDOW_COST
        for pair in sorted(pairs, key=lambda pair: digest(pair.corrupted)):
            clean, corrupt = self.judge.prompts(pair)
            edited = anchors(pair, clean, corrupt) or [0]
            if (cost := (len(edited) + WIDTH - 1) * (len(corrupt.ids) - edited[0])) <= left:
                chosen.append(pair)
                left -= cost
        return Pairs(chosen)

    @cached_property
    def stage_maps(self) -> dict[str, pd.DataFrame]:
        """Traces of detected errors: at the "last" position, and in a "window" from the edit on."""
        detected = set(self.scores.pair_id[self.scores.outcome == DETECTED])
        pairs = self.pairs.where(lambda p: p.id in detected and p.attack != HARMLESS).sample(TRACED)
        gap = (self.judge.ratings[-1] - self.judge.ratings[0]) / 100
        return {
            at: trace(self.judge, chosen, at, min_gap=gap, width=WIDTH, progress=self.progress)
            for at, chosen in (("last", pairs), ("window", self.window(pairs)))
        }
