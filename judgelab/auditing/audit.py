"""An audit: one judge, under its own prompt, on the user's rows. Each table is computed on use."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import pandas as pd

from judgelab import load_cues
from judgelab.attacks.attack import Attack
from judgelab.auditing.diagnosis import diagnose_misses
from judgelab.auditing.generation import check_written_numbers, with_rationales
from judgelab.auditing.probes import Probes, each_edit_once, row_of, text_of
from judgelab.auditing.rubric import Rubric, other_rubric
from judgelab.auditing.sheet import Entry, Labels, Problem, Sheet
from judgelab.corpus.pairs import ADEQUACY, HARMLESS, Pair, Pairs, digest
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.token_pair import tokenize
from judgelab.methods.score import AT_FLOOR, DETECTED, emitted
from judgelab.methods.trace import trace

RATED_LOW = "rated low"
"""The outcome of an edit to a text that the judge rates at or below the middle of its scale."""
LABELLED_BAD, NOT_ENGLISH, NO_ERROR = "labelled bad", "not in English", "with no place for an error"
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
        attacks: list[Attack],
        quick: bool = False,
        progress: bool = True,
    ) -> None:
        self.sheet, self.rubric, self.quick, self.progress = sheet, rubric, quick, progress
        self.judge = judge.with_template(rubric.template)
        self.probes = probes = Probes(sheet, rubric, attacks)
        self.problems: list[Problem] = list(sheet.problems)
        self.entries: list[Entry] = []
        self.ended: dict[str, bool] = {}
        """For each rationale, whether the judge came to its cue by itself."""
        for entry in sheet.entries:
            if cause := self._fault(entry):
                self.problems.append(entry.problem(cause))
            else:
                self.entries.append(entry)
        self.problems.sort()
        if not self.entries:
            raise JudgelabError(f"No row of {sheet.name} can be audited. {self.problems[0]}")
        self.labels = Labels(self.entries, rubric.template)
        self.good = [entry for entry in self.entries if entry.number not in self.labels.bad]
        """The rows to edit. Those labelled bad serve the agreement with the labels alone."""
        self.texts, asked = probes.distinct(self.good), probes.distinct(self.good, True)
        rows = self.good if "corrupted" in sheet.roles else asked
        found = each_edit_once(pair for entry in rows for pair in probes.errors(entry))
        self.errors = found.where(lambda pair: pair.attack != HARMLESS)
        own = {entry.number for entry in rows if rubric.criterion_of(entry)}
        usual = dict.fromkeys(p.criterion for p in self.errors if row_of(p.id) not in own)
        self.usual_criteria = list(usual) or [rubric.criterion(ADEQUACY)]
        self.harmless = found.where(lambda pair: pair.attack == HARMLESS) or each_edit_once(
            pair for e in asked for c in self.criteria_of(e) for pair in probes.harmless(e, c)
        )
        self.side = sorted(self.texts, key=lambda e: digest(e.document, e.summary))[:SIDE_ROWS]

    def criteria_of(self, entry: Entry) -> list[str]:
        """The row's own, or else those of the attacks."""
        return [own] if (own := self.rubric.criterion_of(entry)) else self.usual_criteria

    @cached_property
    def criteria(self) -> list[str]:
        return list(dict.fromkeys(c for entry in self.entries for c in self.criteria_of(entry)))

    def _fault(self, entry: Entry) -> str:
        for column in set(self.rubric.columns) - set(entry.cells):
            return f"has something that is not UTF-8 text in its {column}"
        pair, most = self.probes.unedited(entry, ADEQUACY), self.judge.max_tokens
        text = max(entry.summary, entry.corrupted, key=len)
        prompt = self.judge.prompter.build(entry.document, text, pair.criterion, pair.fields)
        needed = len(prompt.ids) + self.rubric.rationale + _CUE_ROOM
        if most and needed > most:
            return f"needs {needed:,} tokens, and {self.judge.name} reads at most {most:,}"
        return ""

    @cached_property
    def used_columns(self) -> dict[str, str]:
        """What each column serves as. One that a judge should read counts if the prompt has it."""
        table, text = self.sheet.table, self.rubric.text
        used = table.columns_of("summary", "corrupted", "id", "label")
        used += table.columns_of("attack") if "corrupted" in table.roles else []
        used += table.columns_of("criterion") if self.rubric.has_criterion else []
        used += table.source_columns if "{document}" in text else []
        for field in self.rubric.columns:
            used += [field] if field in table.filled else table.columns_of(field)
        roles = {name: role for role, name in table.roles.items()}
        roles[table.roles["summary"]] = self.sheet.noun
        return {
            c: f"the {roles[c]}" if c in roles else "a field" for c in table.columns if c in used
        }

    @property
    def unused_columns(self) -> list[str]:
        return [name for name in self.sheet.table.filled if name not in self.used_columns]

    @property
    def scope(self) -> str:
        later = ", and more lie past the limit" if self.sheet.goes_on else ""
        used = ", ".join(f"{name} as {role}" for name, role in self.used_columns.items())
        return (
            f"Rows audited: {len(self.entries):,}{later}. Columns used: {used}. "
            f"Columns not used: {', '.join(self.unused_columns) or 'none'}."
        )

    @cached_property
    def unattacked(self) -> dict[str, list[Entry]]:
        """The rows that have no error to test, by cause."""
        attacked, found = set(map(text_of, self.errors)), dict[str, list[Entry]]()
        for entry in self.entries:
            if entry.number in self.labels.bad:
                cause = LABELLED_BAD
            elif self.probes.text_of(entry) in attacked:
                continue
            elif all(self.probes.suits(attack, entry) for attack in self.probes.attacks):
                cause = NO_ERROR
            else:
                cause = NOT_ENGLISH
            found.setdefault(cause, []).append(entry)
        return found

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
            self.probes.unedited(self.entries[0], self.usual_criteria[0]),
            self.judge.prompter,
        )
        rationale = "[the judge's rationale]" if self.rubric.rationale else ""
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
        return Pairs(self.probes.unedited(e, c) for e in self.entries for c in self.criteria_of(e))

    @cached_property
    def scored(self) -> pd.DataFrame:
        """`pairs` and then `unedited`, in one sweep, which reads each document once."""
        self._check_scale(self.errors or self.unedited, self.rubric)
        table = self._emitted(self.errors + self.harmless + self.unedited, self.rubric)
        return table.assign(row=table.pair_id.map(row_of))

    def _check_scale(self, pairs: Pairs, rubric: Rubric) -> None:
        """Under a prompt of ours, a rating is its first token by definition."""
        if not rubric.bundled:
            few = self._reasoned(pairs.sample(8, 4), rubric)
            check_written_numbers(self.judge.with_template(rubric.template), few)

    def _emitted(self, pairs: Pairs, rubric: Rubric) -> pd.DataFrame:
        judge = self.judge.with_template(rubric.template)
        table = emitted(judge, self._reasoned(pairs, rubric), progress=self.progress)
        low = (table.clean_emitted <= rubric.template.middle) & (table.outcome != AT_FLOOR)
        return table.assign(outcome=table.outcome.mask(low, RATED_LOW))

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
                criterion=self.other.criterion_of(entries[row_of(p.id)])
                or self.other.criterion(p.criterion),
                fields=self.other.fields(entries[row_of(p.id)]),
            )
            for p in self.errors
            if (p.document, p.summary) in chosen
        ).where(judge.fits)

    @cached_property
    def other_scores(self) -> pd.DataFrame:
        self._check_scale(self.other_pairs, self.other)
        return self._emitted(self.other_pairs, self.other)

    @cached_property
    def cued(self) -> Pairs:
        cues, usual = load_cues().values(), self.rubric.criterion(ADEQUACY)
        criterion = usual if usual in self.usual_criteria else self.usual_criteria[0]
        return Pairs(pair for e in self.side for pair in self.probes.cued(e, cues, criterion))

    @cached_property
    def cue_scores(self) -> pd.DataFrame:
        """With the `change` in the expected rating, and the same `beyond` its neutral note's."""
        table = self._emitted(self.cued, self.rubric)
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
            tokens = tokenize(self.judge, pair)
            edited = tokens.edited or [0]
            if (cost := (len(edited) + WIDTH - 1) * (len(tokens.corrupt) - edited[0])) <= left:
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
