"""Format transfer injection: copy heads' and MLPs' outputs from one format's run into another's."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import product

import pandas as pd

from judgelab.corpus.pairs import Pair
from judgelab.engine import choose_engine
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import Intervention
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast, finite
from judgelab.methods.ablation import Groups, Node, checked_nodes, site_of
from judgelab.sweep.driver import LABELS, SIDES, Method, Runner, sweep

_COLUMNS = ["group", "donor", "recipient", "given", "after", "mass"]


def inject(
    donor: Judge,
    recipient: Judge,
    pairs: Iterable[Pair] | Pair,
    groups: Mapping[Hashable, Iterable[Node]],
    *,
    controls: Iterable[Iterable[Node]] = (),
    each: int | None = None,
    min_gap: float = 0.0,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Copy each `group` of nodes at the last position, from either side of a pair into either.

    The two judges are one model in two formats. One row per pair, group, `donor` side and
    `recipient` side, with the donor's expected rating (`given`), and the recipient's `before` and
    `after`. `rating_mass` is the probability left on its ratings afterwards. `controls` and `each`
    are as in `faithfulness`.
    """
    if donor.model is not recipient.model or donor.edits != recipient.edits:
        raise JudgelabError("Inject between two formats of one judge, made by judge.with_format.")
    named = Groups(groups, list(controls), each)
    lists = [checked_nodes(donor, nodes) for nodes in named.members]

    own_runner = Runner(donor, choose_engine(donor, engine))

    def compute(runner: Runner, pair: Pair) -> pd.DataFrame:
        reader = own_runner if donor.prompter.fork != recipient.prompter.fork else runner
        sources = [reader.engine.read(ids, len(ids) - 1) for ids in donor.encode(pair)]
        rated = Contrast(donor, *(source.logits for source in sources))
        given = [
            rated.measure("expected", logits).item() for logits in (rated.clean, rated.corrupt)
        ]
        cases = list(product(named.met_by(pair.summary, pair.corrupted), SIDES))

        def copied(group: int, side: int, position: int) -> list[Intervention]:
            source = sources[side]
            return [
                Intervention(
                    site_of(node, position), "replace", source.at(site_of(node, source.start))
                )
                for node in lists[group]
            ]

        runs = []
        for ids in recipient.encode(pair):
            logits = runner.engine.read(ids, len(ids) - 1).logits
            variants = [copied(*case, len(ids) - 1) for case in cases]
            runs.append((logits, logits.cpu() + runner.engine.shifts(ids, variants, True)))
        contrast, rows = Contrast(recipient, runs[0][0], runs[1][0]), []
        for side, (_, logits) in enumerate(runs):
            after = contrast.measure(
                "expected", finite(logits[:, recipient.rating_ids].double(), "logits")
            )
            mass = logits.softmax(-1)[:, recipient.rating_ids].sum(-1)
            for (n, by), *values in zip(cases, after.tolist(), mass.tolist(), strict=True):
                rows.append((n, by, side, given[by], *values))
        return pd.DataFrame(rows, columns=_COLUMNS).assign(**contrast.baseline())

    settings = {"version": 1, "groups": lists, "donor": donor.template.key, **named.settings}
    method = Method("inject", settings, _COLUMNS, compute)
    rows = sweep(method, recipient, pairs, "expected", min_gap, engine, progress)
    return rows[LABELS].assign(
        group=rows.group.map(named.names),
        donor=rows.donor.map(SIDES),
        recipient=rows.recipient.map(SIDES),
        given=rows.given,
        before=rows.clean_expected.where(rows.recipient == 0, rows.corrupt_expected),
        after=rows.after,
        rating_mass=rows.mass,
    )
