"""Format transfer injection: copy heads' and MLPs' outputs from one format's run into another's."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import product

import pandas as pd

from judgelab.engine import choose_engine
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import Intervention
from judgelab.judges.judge import Judge
from judgelab.judges.readout import EVERY_LOGIT, Contrast, finite
from judgelab.judges.token_pair import TokenPair, reader_for, tokenize
from judgelab.methods.sites import Groups, Node, checked_nodes, site_of
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import LABELS, SIDES, Method, SomePairs, as_list, by_side, sweep

_COLUMNS = ["group", "donor", "recipient", "given", "after", "mass"]


def inject(
    donor: Judge,
    recipient: Judge,
    pairs: SomePairs,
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
    listed = as_list(pairs)
    donor, originals = reader_for(donor, listed), {pair.id: pair for pair in listed}
    own_runner = Runner(donor, choose_engine(donor, engine))

    def compute(runner: Runner, pair: TokenPair) -> pd.DataFrame:
        reader = own_runner if donor.fork != runner.judge.fork else runner
        theirs = tokenize(donor, originals[pair.id])
        sources = [reader.read_last(ids) for ids in theirs.sides]
        rated = Contrast(theirs.readout, *(source.logits for source in sources))
        given = rated.measure(rated.sides).tolist()
        cases = list(product(named.met_by(*pair.texts), SIDES))

        def copied(group: int, side: int, position: int) -> list[Intervention]:
            values = [sources[side].at(site_of(n, sources[side].start)) for n in lists[group]]
            sites = [site_of(node, position) for node in lists[group]]
            return [Intervention(s, "replace", v) for s, v in zip(sites, values, strict=True)]

        runs = []
        for ids in pair.sides:
            logits = runner.read_last(ids).logits
            variants = [copied(*case, len(ids) - 1) for case in cases]
            runs.append((logits, logits.cpu() + runner.engine.shifts(ids, variants, EVERY_LOGIT)))
        contrast, rows = Contrast(pair.readout, runs[0][0], runs[1][0]), []
        for side, (_, logits) in enumerate(runs):
            after = contrast.measure(finite(pair.readout.values(logits), "logits"))
            mass = logits.softmax(-1)[:, pair.readout.answers].sum(-1)
            for (n, by), *values in zip(cases, after.tolist(), mass.tolist(), strict=True):
                rows.append((n, by, side, given[by], *values))
        return pd.DataFrame(rows, columns=_COLUMNS).assign(**contrast.baseline())

    settings = {"version": 1, "groups": lists, "donor": donor.template.key, **named.settings}
    method = Method("inject", settings, _COLUMNS, compute)
    rows = sweep(method, recipient, listed, None, min_gap, engine, progress)
    return rows[LABELS].assign(
        group=rows.group.map(named.names),
        donor=rows.donor.map(SIDES),
        recipient=rows.recipient.map(SIDES),
        given=rows.given,
        before=by_side(rows, rows.recipient),
        after=rows.after,
        rating_mass=rows.mass,
    )
