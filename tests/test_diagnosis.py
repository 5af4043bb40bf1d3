"""The diagnosis on signals whose truth is known, and the planted faults against plain hooks."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import judgelab as jl
from judgelab.auditing import diagnosis as misses
from judgelab.auditing.diagnosis import calibrate, caution, diagnose
from judgelab.auditing.signals import Fault, Faulty, Signals, signals
from judgelab.engine import Hooks
from judgelab.judges.readout import EVERY_LOGIT
from judgelab.judges.token_pair import tokenize
from judgelab.paths import ROOT


def synthetic(*groups):
    """Each group is 40 pairs of an attack and an outcome, with a size at the edit and the end."""
    rng, rows, moves = np.random.default_rng(0), [], []
    for attack, outcome, sizes in groups:
        rows += [(f"{attack}{n}", f"d{n}", attack, "Adequacy", outcome) for n in range(40)]
        moves.append(rng.normal(size=(40, 2, 4, 16)))
        moves[-1][:, :, 2:, 0] += np.array(sizes)[:, None]
    columns = ["pair_id", "document_id", "attack", "criterion", "outcome"]
    return Signals(pd.DataFrame(rows, columns=columns), np.concatenate(moves))


HEALTHY = [("error", "detected", (8, 8)), ("harmless", "missed", (0, 0))]


@pytest.mark.parametrize(
    ("sizes", "name"),
    [
        ((0, 0), "not noticed"),
        ((8, 0), "not routed"),
        ((8, 8), "not integrated"),
        ((0, 8), "undetermined"),
    ],
)
def test_a_miss_is_named_by_where_it_shows(sizes, name):
    table = diagnose(synthetic(("miss", "missed", sizes)), calibrate(synthetic(*HEALTHY)))
    assert (table.diagnosis == name).mean() >= 0.8


@pytest.mark.parametrize(
    ("groups", "reason"),
    [
        (HEALTHY[:1], "under 8 harmless edits"),
        (HEALTHY[1:], "under 8 detected errors"),
        ([("error", "detected", (0, 0)), HEALTHY[1]], "no layer tells"),
    ],
)
def test_with_nothing_to_calibrate_on_it_is_undetermined(groups, reason):
    table = diagnose(synthetic(("miss", "missed", (8, 8))), calibrate(synthetic(*groups)))
    assert set(table.diagnosis) == {"undetermined"} and reason in table.reason[0]


def test_no_miss_is_diagnosed_on_its_own_document(judge, monkeypatch):
    read, seen = synthetic(*HEALTHY, ("miss", "missed", (8, 0))), []
    pairs = jl.Pairs(
        jl.Pair(r.pair_id, r.document_id, "", "a", "b") for r in read.table.itertuples()
    )

    def looked_up(judge, wanted, progress):
        return read.where(
            read.table.pair_id.isin(
                [p.id for p in jl.Pairs([wanted] if isinstance(wanted, jl.Pair) else wanted)]
            )
        )

    def spied(some, calibration):
        seen.append(set(some.table.document_id) & calibration[1])
        return diagnose(some, calibration[0])

    monkeypatch.setattr(misses, "CALIBRATING", 25)
    monkeypatch.setattr(misses, "signals", looked_up)
    monkeypatch.setattr(misses, "calibrate", lambda s: (calibrate(s), set(s.table.document_id)))
    monkeypatch.setattr(misses, "diagnose", spied)
    table = misses.diagnose_misses(judge, pairs, read.table)
    assert sorted(table.pair_id) == sorted(f"miss{n}" for n in range(40))
    assert len(seen) == 11 and not any(seen)


def test_the_signals_are_the_plain_models_states(judge, pairs):
    clean, corrupt = judge.encode(pairs[0])
    place = next(n for n, token in enumerate(clean) if token != corrupt[n]) + 1  # the 0 of 70
    before, after = (
        torch.cat(judge.model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1:-1])
        for ids in (clean, corrupt)
    )
    moved, (moves,) = after - before, signals(judge, pairs[0]).moves
    assert np.allclose(moves[0, :-1], moved[:, place] + moved[:, place + 1], atol=1e-4)
    assert np.allclose(moves[1, :-1], moved[:, -1], atol=1e-4)


@pytest.mark.parametrize("kind", ["within", "after", "cut"])
def test_a_planted_fault_equals_hooks_on_the_plain_model(judge, pairs, kind):
    direction = torch.nn.functional.normalize(torch.arange(32.0) - 9, dim=0)
    removals = dict.fromkeys((0, 1), 3 * direction[None].numpy())
    engine = Faulty(judge, replace(Fault(), **{kind: True if kind == "cut" else removals}))
    for pair in pairs:
        prompt = judge.prompts(pair)[1]
        span, size = prompt.tokens_of(pair.corrupted), len(prompt.ids)
        where = slice(span.start, span.stop) if kind == "within" else slice(span.stop, None)

        def project(module, inputs, out, where=where):
            out[:, where] -= (out[:, where] @ direction)[..., None] * direction

        mask = torch.full((size, size), -torch.inf).triu(1)
        mask[span.stop :, span.start : span.stop] = -torch.inf if kind == "cut" else 0
        layers = [] if kind == "cut" else judge.model.model.layers[:2]
        hooks = [layer.register_forward_hook(project) for layer in layers]
        plain = judge.model(torch.tensor([prompt.ids]), attention_mask=mask[None, None]).logits
        for hook in hooks:
            hook.remove()
        assert torch.allclose(engine.read_summary(prompt.ids, span).logits, plain[0, -1], atol=1e-4)
        assert not torch.allclose(plain, judge.model(torch.tensor([prompt.ids])).logits, atol=1e-2)


def test_a_faulty_judge_never_gets_the_healthy_ones_signals(judge, pairs):
    healthy, cut = signals(judge, pairs[0]), signals(judge, pairs[0], Fault(cut=True))
    assert np.abs(cut.moves[0, 1]).max() < 1e-4 < np.abs(healthy.moves[0, 1]).max()


def test_knocked_out_heads_and_frozen_mlps_equal_patches_on_hooks(judge, pairs):
    pair = tokenize(judge, pairs[3])  # its corrupt text is the longer
    hooks, (clean_span, span) = Hooks(judge), pair.content
    before, after = (hooks.read(ids, 0) for ids in pair.sides)
    longer = len(pair.corrupt) - len(pair.clean)
    zeroed = [
        jl.Intervention(jl.Site(n, "head", p, h), "zero")
        for n in range(3)
        for h in range(4)
        for p in pair.edited
    ]
    frozen = [
        jl.Intervention(jl.Site(n, "mlp", p), "replace", before.at(jl.Site(n, "mlp", p - longer)))
        for n in (1, 2)
        for p in range(span.stop, len(pair.corrupt))
    ]
    shifts = hooks.shifts(pair.corrupt, [zeroed, frozen], EVERY_LOGIT)
    assert longer > 0 and shifts.abs().amax(1).min() > 1e-3
    for fault, shift in zip((Fault(knockout=True), Fault(frozen=(1, 2))), shifts, strict=True):
        engine = Faulty(judge, fault)
        clean = engine.read_summary(pair.clean, clean_span)
        found = engine.read_summary(pair.corrupt, span, pair.edited, clean)
        assert torch.allclose(found.logits, after.logits + shift, atol=1e-4)


def test_the_report_and_the_manual_give_the_figure_of_the_shipped_test():
    figure = re.search(r"experimental: .* named (\d+%) rightly", caution())[1]
    assert f"names {figure} " in (ROOT / "docs/audit.md").read_text(encoding="utf-8")
