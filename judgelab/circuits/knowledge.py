"""What a judge knows: whether its likeliest next token completes a fact."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from judgelab.corpus.columns import open_table
from judgelab.corpus.layouts import Needs
from judgelab.corpus.pairs import digest
from judgelab.engine import choose_engine
from judgelab.judges.judge import Judge
from judgelab.judges.readout import finite
from judgelab.methods.ablation import Ablation
from judgelab.methods.sites import Groups, Node, checked_nodes
from judgelab.paths import DATA
from judgelab.sweep.driver import Runner, Sweep, Task
from judgelab.sweep.pairs import SomePairs
from judgelab.sweep.shipped import UNSHIPPED, derived_table

FACTS = Needs(("question", "fact", "topic"), (("question",), ("fact",)))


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
    table = open_table(path, FACTS)
    facts = []
    for row, text in table.texts():
        if not (text["question"] and text["fact"]):
            raise table.refuse(row, "lacks a prompt or an answer")
        facts.append(
            Fact(f"{path.stem}/{row.number}", text["topic"], text["question"], text["fact"])
        )
    table.tell_unused()
    return facts


MISSED = "the intact judge gets it wrong"
TOGETHER = 128
"""Facts that each group runs on at once."""


def _recall(
    lists: list[list[Node]], removal: Ablation, runner: Runner, items: list[tuple]
) -> Iterator[pd.DataFrame]:
    """An item is a prompt, its answer's token, and the groups to remove. A miss has group -1."""
    intact = removal.everywhere(runner, [], [ids for ids, *_ in items])
    known = [
        n
        for n, logits in enumerate(intact)
        if finite(logits.cpu(), "logits").argmax() == items[n][1]
    ]
    rows: dict[int, list[tuple]] = {n: [] for n in known}
    for group, nodes in enumerate(lists):
        if chosen := [n for n in known if group in items[n][2]]:
            found = removal.everywhere(runner, nodes, [items[n][0] for n in chosen])
            for n, logits in zip(chosen, found, strict=True):
                prob = finite(logits.cpu(), "logits").softmax(-1)
                answer = items[n][1]
                rows[n].append((group, float(prob.argmax() == answer), float(prob[answer])))
    for n in range(len(items)):
        yield pd.DataFrame(rows.get(n, [(-1, 0.0, 0.0)]), columns=["group", "right", "prob"])


def know_without(
    judge: Judge,
    facts: Sequence[Fact],
    groups: Mapping[Hashable, Iterable[Node]],
    *,
    reference: SomePairs | None = None,
    controls: Iterable[Iterable[Node]] = (),
    each: int | None = None,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per fact that the intact judge gets right, and `group` of nodes, zeroed everywhere.

    A fact is still `right` if the likeliest token is its answer's first, which has the
    probability `prob`. Each fact is its own document. `controls` and `each` are as in
    `faithfulness`. With `reference`, a node gives its mean output on those pairs in place of zero.
    """
    named = Groups(groups, list(controls), each)
    lists = [checked_nodes(judge, nodes) for nodes in named.members]
    removal = Ablation(judge, "all", "zero" if reference is None else "mean", [], reference)
    runner = Runner(judge.with_template("plain"), choose_engine(judge, engine))  # a "1" stays whole
    prompts = [judge.prompter.cloze(fact.prompt, fact.answer) for fact in facts]

    items = [
        (*prompt, named.met_by(fact.prompt)) for prompt, fact in zip(prompts, facts, strict=True)
    ]
    recall = partial(_recall, lists, removal)
    columns = {"fact": int, "group": int, "right": float, "prob": float}

    means = {} if reference is None else removal.settings

    def compute() -> pd.DataFrame:
        weights = judge.fingerprint()
        found = dict[str, pd.DataFrame]()
        name = f"{UNSHIPPED}-facts-{digest(weights, runner.name, lists, means)}"
        tasks = [Task(digest(item), digest(item), item) for item in items]
        groups = [tasks[n : n + TOGETHER] for n in range(0, len(tasks), TOGETHER)]
        Sweep(name, runner, weights, recall, progress).run(groups, found.__setitem__)
        rows = [
            (n, r.group, r.right, r.prob)
            for n, t in enumerate(tasks)
            for r in found[t.key].itertuples()
            if r.group >= 0
        ]
        return pd.DataFrame(rows, columns=list(columns)).astype(columns)

    def again(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        (live,) = recall(runner, [items[table.fact[0]]])
        return live, table.loc[table.fact == table.fact[0], live.columns]

    decisive = {"version": 1, **named.settings, **means}, lists, prompts, runner.name
    table, source = derived_table("facts", judge, decisive, compute, again)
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
