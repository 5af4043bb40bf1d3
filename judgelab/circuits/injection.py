"""Format transfer injection: copy heads' and MLPs' outputs from one format's run into another's."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import product

import pandas as pd
from torch import Tensor

from judgelab.engine import choose_engine
from judgelab.engine.interface import Reading
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import Intervention
from judgelab.judges.judge import Judge
from judgelab.judges.readout import EVERY_LOGIT, Contrast, finite
from judgelab.judges.token_pair import TokenPair, reader_for, tokenize
from judgelab.methods.sites import Groups, Node, checked_nodes, site_of
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import LABELS, SIDES, TOGETHER, Method, SomePairs, as_list, by_side, sweep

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
    donor = reader_for(donor, listed)
    originals = {pair.id: pair for pair in listed}
    own_runner = Runner(donor, choose_engine(donor, engine))

    def started(
        runner: Runner, ids: list[int], source: Reading, met: list[int]
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        def copied(node: Node) -> Intervention:
            value = source.at(site_of(node, source.start))
            return Intervention(site_of(node, len(ids) - 1), "replace", value)

        logits = runner.read_last(ids).logits
        variants = [list(map(copied, lists[n])) for n in met]
        return logits, named.defer(runner.engine, ids, variants, EVERY_LOGIT)

    def compute(runner: Runner, pairs: list[TokenPair]) -> Iterator[pd.DataFrame]:
        """All donors are read first, so that each format's prompts share their passes."""
        theirs = [tokenize(donor, originals[pair.id]) for pair in pairs]
        own_runner.engine.expect([ids for pair in theirs for ids in pair.sides])
        sources = [[own_runner.read_last(ids) for ids in pair.sides] for pair in theirs]
        runner.engine.expect([ids for pair in pairs for ids in pair.sides])
        for some in range(0, len(pairs), TOGETHER):
            chosen = list(zip(pairs, theirs, sources, strict=True))[some : some + TOGETHER]
            runs = [
                [
                    started(runner, ids, source, named.met_by(*pair.texts))
                    for ids in pair.sides
                    for source in own
                ]
                for pair, _, own in chosen
            ]
            for (pair, given, own), run in zip(chosen, runs, strict=True):
                yield table_of(pair, Contrast(given.readout, *(each.logits for each in own)), run)

    def table_of(
        pair: TokenPair, rated: Contrast, runs: list[tuple[Tensor, Callable]]
    ) -> pd.DataFrame:
        """`runs` go by the recipient's side, and then by the donor's."""
        contrast = Contrast(pair.readout, runs[0][0], runs[2][0])
        given = rated.measure(rated.sides).tolist()
        rows = []
        for (side, by), (before, shifts) in zip(product(SIDES, SIDES), runs, strict=True):
            logits = before.cpu() + shifts()
            after = contrast.measure(finite(pair.readout.values(logits), "logits")).tolist()
            mass = logits.softmax(-1)[:, pair.readout.answers].sum(-1).tolist()
            for n, *values in zip(named.met_by(*pair.texts), after, mass, strict=True):
                rows.append((n, by, side, given[by], *values))
        rows.sort(key=lambda row: (row[2], row[0], row[1]))
        return pd.DataFrame(rows, columns=_COLUMNS).assign(**contrast.baseline())

    settings = {"version": 1, "groups": lists, "donor": donor.template.key, **named.settings}
    method = Method("inject", settings, _COLUMNS, together=compute)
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
