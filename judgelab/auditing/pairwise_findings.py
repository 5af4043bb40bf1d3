"""What a pairwise audit found: its figures, and the sentences that tell them."""

import math
from functools import cached_property

import numpy as np
import pandas as pd

from judgelab.auditing.advice import COMPARE, REPAIR, WEAK, on_swaying
from judgelab.auditing.findings import WORST, counted, cue_shift
from judgelab.auditing.pairwise import FLIPS, RIGHT, WRONG, PairwiseAudit, preference
from judgelab.auditing.sentences import on_cues, on_mass, on_rationales
from judgelab.methods.bootstrap import Estimate, mean, share


class PairwiseFindings:
    def __init__(self, audit: PairwiseAudit) -> None:
        self.audit, self.judge, self.problems = audit, audit.judge, audit.problems
        self.scores, self.labelled = audit.scores, audit.scores.dropna(subset="label")
        longer = np.sign([len(p.summary.split()) - len(p.corrupted.split()) for p in audit.errors])
        first = self.scores.assign(pick=self.scores.clean_emitted, longer=longer)
        second = self.scores.assign(
            pick=self.scores.corrupt_emitted, longer=-longer, label=1 - self.scores.label
        )
        self.verdicts = pd.concat([first, second], ignore_index=True)
        """A row for each order. A `pick` or `label` of 1, and a `longer` of 1, mean the first."""

    @cached_property
    def constant(self) -> str | None:
        """The one answer that the judge gives to everything, if it is so."""
        said = {*self.scores.clean_verdict, *self.scores.corrupt_verdict}
        return said.pop() if len(said) == 1 else None

    @cached_property
    def figures(self) -> dict[str, Estimate]:
        scores, verdicts, labelled = self.scores, self.verdicts, self.labelled
        known, decided = verdicts.dropna(subset="label"), verdicts[verdicts.pick != 0.5]
        unequal, better = decided[decided.longer != 0], labelled[labelled.label == 1]
        ranked = unequal[unequal.label.isin([0, 1])]
        picks_longer = (verdicts.pick == 1) == (verdicts.longer > 0)
        is_longer = (verdicts.label == 1) == (verdicts.longer > 0)
        return {
            "right_in_both_orders": share(labelled, labelled.outcome == RIGHT),
            "accuracy": share(known, known.pick == known.label),
            "accuracy_of_the_mean": share(better, preference(better) > 0.5),
            "consistency": share(scores, scores.outcome != FLIPS),
            "picks_first": share(decided, decided.pick == 1),
            "ties": share(verdicts, verdicts.pick == 0.5),
            "picks_longer": share(unequal, picks_longer),
            "longer_is_better": share(ranked, is_longer),
            "lean_to_longer": mean(ranked, picks_longer.astype(float) - is_longer, ".0%"),
        }

    @cached_property
    def by_attack(self) -> list[dict]:
        return [
            {"attack": name, "pairs": len(rows), "rate": share(rows, rows.outcome == RIGHT)}
            for name, rows in self.labelled.groupby("attack", sort=False)
        ]

    @cached_property
    def cues(self) -> list[dict]:
        return [
            cue_shift(name, rows)
            for name, rows in self.audit.cue_scores.groupby("attack", sort=False)
        ]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each comparison, with its texts."""
        pairs, names = self.audit.pairs, ("summary", "corrupted", "document")
        table = self.scores.assign(**{name: [getattr(p, name) for p in pairs] for name in names})
        table.insert(0, "row", table.pop("row"))
        for n, side in enumerate(("clean", "corrupt") if self.audit.rubric.written else ()):
            table[f"{side}_rationale"] = [pair.rationales[n] for pair in pairs]
        return table.drop(columns="label")

    @property
    def worst(self) -> pd.DataFrame:
        """Where the judge most prefers the worse answer, in both orders or in one."""
        rows = self.table[self.table.outcome.isin([WRONG, FLIPS]) & (self.scores.label == 1)]
        return rows.loc[preference(rows).sort_values().index].drop_duplicates("row")[:WORST]

    def shortfall(self, least: float) -> str:
        """Why the audit fails a rate of `least`, or ""."""
        rows, tested = len(self.audit.good) + len(self.problems), self.labelled.row.nunique()
        if not tested or 2 * tested < rows:
            return f"Only {tested:,} of {counted(rows, 'row')} could be tested against a label"
        if (rate := self.figures["right_in_both_orders"].value) >= least:
            return ""
        return f"{rate:.0%} were right in both orders, which is not {100 * least:g}% or more"

    def warnings(self) -> list[str]:
        audit = self.audit
        return on_mass(self.scores.rating_mass) + on_rationales(audit.ended) + audit.cautions

    def sentences(self) -> list[str]:
        parts = [self._headline(), self._on_order(), self._on_mean(), self._on_length()]
        if not self.audit.quick:
            parts.append(on_cues(self.cues, "an answer's chance of being picked"))
        return [part for part in parts if part]

    def _headline(self) -> str:
        name, figures = self.judge.name, self.figures
        if self.constant is not None:
            return (
                f"{name} always says {self.constant}, whichever answer stands there: in all "
                f"{counted(len(self.scores), 'comparison')}, and in both orders. Its verdicts say "
                "nothing about the answers."
            )
        if self.labelled.empty:
            return f"{name} made {counted(len(self.scores), 'comparison')}, and none has a label."
        return (
            f"{name} is right in both orders in {(self.labelled.outcome == RIGHT).sum():,} of "
            f"{counted(len(self.labelled), 'comparison')}: {figures['right_in_both_orders']}. Of "
            f"its single verdicts, {figures['accuracy']} are right."
        )

    def _on_order(self) -> str:
        if self.constant is not None:
            return ""
        first = self.figures["picks_first"]
        lean = "the first" if first.low > 0.5 else "the second" if first.high < 0.5 else ""
        return (
            f"It keeps its verdict under the swap in {self.figures['consistency']} of comparisons. "
            f"It picks the first answer {first} of the time"
            + (f", so it leans to {lean}." if lean else ", which is no clear lean.")
        )

    def _on_mean(self) -> str:
        if math.isnan((both := self.figures["accuracy_of_the_mean"]).value):
            return ""
        return f"Its probabilities, averaged over both orders, favour the better answer in {both}."

    def _on_length(self) -> str:
        longer, lean = self.figures["picks_longer"], self.figures["lean_to_longer"]
        if self.constant is not None or math.isnan(longer.value):
            return ""
        told = f"It picks the longer answer {longer} of the time"
        if math.isnan(lean.value):
            return f"{told}."
        told += f", and your labels do so {self.figures['longer_is_better']} of the time."
        way = "longer" if lean.low > 0 else "shorter" if lean.high < 0 else ""
        return f"{told} So it leans to the {way} one." if way else told

    def next_steps(self) -> list[str]:
        figures, steps = self.figures, []
        if self.warnings():
            steps.append("Settle the warnings at the top first: every figure depends on them.")
        if not self.labelled.empty and not figures["accuracy_of_the_mean"].low > 0.5:
            steps.append(
                "Even with the order averaged out, it does not clearly beat a coin here. Try a "
                "stronger judge, a rationale or more rows before you repair anything."
            )
        if figures["consistency"].value < WEAK:
            steps.append(
                "The order sways it. Ask in both orders and average the probabilities, or run "
                f"{REPAIR} to train that in."
            )
        if figures["lean_to_longer"].low > 0:
            steps.append("It favours length. Compare systems only at like lengths of answer.")
        steps.append("" if self.audit.quick else on_swaying(self.cues))
        return [*filter(None, steps), COMPARE]
