"""What a judge knows: whether its likeliest next token completes a fact."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from judgelab.corpus.columns import Layout, open_table
from judgelab.engine import choose_engine
from judgelab.engine.batches import within_memory
from judgelab.judges.interventions import Intervention
from judgelab.judges.judge import Judge
from judgelab.judges.readout import finite
from judgelab.methods.ablation import Groups, Node, checked_nodes, site_of
from judgelab.paths import DATA
from judgelab.sweep.driver import Runner, progress_bar, whole

FACTS = Layout(("question", "fact", "topic"), (("question",), ("fact",)))


@dataclass(frozen=True)
class Fact:
    """`answer` follows `prompt` after a space."""

    id: str
    topic: str
    prompt: str
    answer: str


def load_facts(source: str | Path | None = None) -> list[Fact]:
    """The 400 sample facts, or those of a file with the columns `prompt` and `answer`."""
    path = Path(source or DATA / "corpus/facts.jsonl").expanduser()
    table, facts = open_table(path, FACTS), []
    for row, text in table.texts():
        if not (text["question"] and text["fact"]):
            raise table.refuse(row, "lacks a prompt or an answer")
        facts.append(
            Fact(f"{path.stem}/{row.number}", text["topic"], text["question"], text["fact"])
        )
    table.tell_unused()
    return facts


MISSED = "the intact judge gets it wrong"


@within_memory("the facts")
def know_without(
    judge: Judge,
    facts: Sequence[Fact],
    groups: Mapping[Hashable, Iterable[Node]],
    *,
    controls: Iterable[Iterable[Node]] = (),
    each: int | None = None,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per fact that the intact judge gets right, and `group` of nodes, zeroed everywhere.

    A fact is still `right` if the likeliest token is its answer's first, which has the
    probability `prob`. Each fact is its own document. `controls` and `each` are as in
    `faithfulness`.
    """
    named = Groups(groups, list(controls), each)
    lists = [checked_nodes(judge, nodes) for nodes in named.members]
    runner = Runner(judge.with_template("plain"), choose_engine(judge, engine))  # a "1" stays whole
    prompts = [judge.prompter.cloze(fact.prompt, fact.answer) for fact in facts]

    def rows(number: int) -> list[tuple[int, int, float, float]]:
        ids, answer = prompts[number]
        logits = finite(runner.engine.read(ids, 0).logits.cpu(), "logits")
        if logits.argmax() != answer:
            return []
        met = named.met_by(facts[number].prompt)
        variants = [[Intervention(site_of(node), "zero") for node in lists[n]] for n in met]
        after = finite(logits + runner.engine.shifts(ids, variants, every_token=True), "logits")
        results = zip(met, after.argmax(-1) == answer, after.softmax(-1)[:, answer], strict=True)
        return [(number, n, float(right), float(prob)) for n, right, prob in results]

    columns = {"fact": int, "group": int, "right": float, "prob": float}

    def compute() -> pd.DataFrame:
        numbers = progress_bar("facts", len(facts), progress, range(len(facts)))
        return pd.DataFrame([r for n in numbers for r in rows(n)], columns=[*columns]).astype(
            columns
        )

    def again(table: pd.DataFrame) -> tuple[list, pd.DataFrame]:
        return rows(table.fact[0]), table.loc[table.fact == table.fact[0], [*columns]]

    decisive = {"version": 1, **named.settings}, lists, prompts, runner.name
    table, source = whole("facts", judge, decisive, compute, again)
    result = pd.DataFrame([facts[n] for n in table.fact], columns=["id", "topic"], dtype=str)
    result = result.rename(columns={"id": "document_id"}).assign(
        group=table.group.map(named.names), right=table.right.astype(bool), prob=table.prob
    )
    missed = len(facts) - table.fact.nunique()
    result.attrs = {
        "judge": judge.name,
        "facts": len(facts),
        "dropped": {MISSED: missed} if missed else {},
    }
    result.attrs["sources"] = {source: len(facts)}
    return result
