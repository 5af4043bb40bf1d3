"""Each claim's rule, as its notebook writes it, on synthetic tables."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from synthetic import GOOD, ROWS, effects, functions_of, lens, spanning, specificities

import judgelab as jl
from judgelab.study import heads, stages
from judgelab.study.verdicts import gate


@pytest.fixture
def rules(study):
    names = {**vars(stages), **vars(heads), "permutations": itertools.permutations}
    names |= {"study": study, "criteria": ["Readability", "Adequacy"], "stages": stages}
    return functions_of("BS", names)


@pytest.mark.parametrize(
    ("attn", "mlp", "bs1", "bs2"),
    [
        ([0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5], "holds", "holds"),
        ([0.5, 0.5, 0, 0], [0.3, 0, 0.35, 0.35], "holds", "differs"),
        ([0.1, 0.1, 0, 0], [0.3, 0, 1, 1], "differs", "holds"),
        ([0.4, 0, 0, 0.6], [0, 0.5, 0.5, 0], "differs", "holds"),
        ([2, 2, 1, 1], [0, 0, 0.5, 0.5], "holds", "differs"),
    ],
)
def test_bs1_and_bs2(rules, study, attn, mlp, bs1, bs2):
    table = effects(attn, mlp)
    assert [rules[name](study, table).outcome for name in ("bs1", "bs2")] == [bs1, bs2]
    study.scores = GOOD.assign(clean=1.0)
    assert {rules[name](study, table).outcome for name in ("bs1", "bs2")} == {"inconclusive"}


def test_what_is_picked_on_one_half_is_tested_on_the_other(rules, study):
    def mixed(first, second):
        return pd.concat([study.halves(first)[0], study.halves(second)[1]])

    stages_apart = mixed(effects([1, 0, 0], [0, 1, 0]), effects([0, 1, 0], [0, 0, 1]))
    assert rules["bs1"](study, stages_apart).outcome == "differs"
    assert (
        rules["bs6"](study, mixed(effects([], [0, 1, 0]), effects([], [0, 0, 1]))).outcome
        == "differs"
    )
    agreed = mixed(effects([], [0, 0.4, -0.3]), effects([], [0, 0.3, -0.4]))
    assert rules["bs6"](study, agreed).outcome == "holds"


@pytest.mark.parametrize(
    ("step", "tops", "outcome"),
    [(6, [1] * 8 + [3], "holds"), (3, [3] * 9, "differs"), (5, [1] * 8 + [3], "differs")],
)
def test_bs3(rules, study, step, tops, outcome):
    mass = [0.01 if layer < step else 0.9 for layer in range(-1, 8)]
    assert rules["bs3"](study, lens(mass, tops, tops)).outcome == outcome


def test_bs6_needs_every_attack(rules, study):
    table = effects([], [0.0, -0.3])
    assert rules["bs6"](study, table).outcome == "holds"
    assert rules["bs6"](study, table[table.attack != "read_tense"]).outcome == "inconclusive"
    table.loc[table.attack == "read_tense", "effect"] *= 0.3
    assert rules["bs6"](study, table).outcome == "differs"
    assert rules["bs6"](study, effects([], [1.0, 0.0])).outcome == "differs"  # layer 0 is left out


def spreading(criterion, by="criterion"):
    table = ROWS.merge(pd.DataFrame({"layer": 0, "offset": [0, 3], "corrupt": 0}), how="cross")
    return table.assign(patched=((table.offset == 0) | table[by].isin(criterion)) * 0.5)


def test_bs7(rules, study):
    yes, no = spreading(["Readability"]), spreading(["Adequacy"])
    assert outcomes(study, partial(rules["bs7"], study), yes, no, 20) == THREE


@pytest.mark.parametrize("count", [0, 4])
def test_bs7_names_a_criterion_with_too_few_documents(rules, study, count):
    table = spreading(["Readability"])
    kept = table.document_id[table.criterion == "Readability"].unique()[:count]
    rows = table[(table.criterion == "Adequacy") | table.document_id.isin(kept)]
    verdict = rules["bs7"](study, rows)
    assert verdict.outcome == "inconclusive"
    assert "of Readability that pass the filters lie in under five documents" in verdict.reason


def test_one_attack_that_spreads_is_not_a_difference_between_criteria(rules, study):
    def specific(table):
        null = rules["bs7"](study.null("dealt"), *jl.nulls.shuffled_criteria(table, "attack"))
        return rules["bs7"](study, table).against(null).specific

    assert specific(spreading(["Readability"])) == "true"
    assert specific(spreading(["read_tense"], "attack")) == "unclear"


def split(study, yes, no, count=10):
    """A table like `yes` in `count` documents of the test half, and like `no` in the others."""
    chosen = sorted(set(study.halves(GOOD)[1].document_id))[:count]
    return pd.concat([yes[yes.document_id.isin(chosen)], no[~no.document_id.isin(chosen)]])


def outcomes(study, rule, yes, no, count=10):
    """On a table that bears the claim out, one that refutes it, and a mixture of the two."""
    return [rule(table).outcome for table in (yes, no, split(study, no, yes, count))]


THREE = ["holds", "differs", "inconclusive"]
STAGED = effects([0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5])


def test_bs1_bs2_and_bs13_are_open_when_documents_disagree(rules, study):
    late = effects([0, 0, 0.5, 0.5], [0.5, 0.5, 0, 0])
    assert outcomes(study, partial(rules["bs1"], study), STAGED, late)[2] == "inconclusive"
    assert outcomes(study, partial(rules["bs2"], study), STAGED, late, 4)[2] == "inconclusive"
    early, late = effects([0.5, 0, 0], [0, 0.5, 0]), effects([0.5, 0, 0], [0, 0, 0.5])
    assert "fewer than three layers" in rules["bs13"](study, early, 5).reason
    assert outcomes(study, lambda t: rules["bs13"](study, t, 1), early, late, 8) == THREE


def test_bs3_is_open_when_documents_disagree(rules, study):
    mass = [0.01] * 6 + [0.9] * 3
    settled, wavering = (lens(mass, tops, tops) for tops in ([3] * 9, [1] * 8 + [3]))
    assert outcomes(study, partial(rules["bs3"], study), settled, wavering, 4) == THREE


@pytest.mark.parametrize("claim", ["bs4", "bs5a"])
def test_bs4_and_bs5a(rules, study, claim):
    tuned = effects([0.4, 0.4, 0.1, 0.1], [0.1, 0.1, 0.4, 0.4])
    blurred = effects([0.3, 0.3, 0.2, 0.2], [0.2, 0.2, 0.3, 0.3])
    rule = partial(rules[claim], study, tuned)
    assert outcomes(study, rule, blurred, STAGED) == THREE
    chance = gate(GOOD.assign(clean=3.0), blurred, "base")
    assert rule(blurred, obstacle=chance).reason == chance
    assert rule(blurred[:0], missing="no base").outcome == "not run"
    against = specificities(lambda s, base: rules[claim](s, tuned, base), study, blurred, STAGED)
    assert against == ["true", "false"]


def test_bs5b(rules, study):
    def rising_at(step):
        return lens([0.01 if layer < step else 0.9 for layer in range(-1, 8)], [3] * 9, [3] * 9)

    rule = partial(rules["bs5b"], study, rising_at(5))
    assert outcomes(study, rule, rising_at(7), rising_at(5), 20) == THREE
    study.scores = GOOD.assign(clean=1.0)
    assert rule(rising_at(7)).outcome == "inconclusive"


def test_bs8(rules):
    def outcome(prometheus):
        return rules["bs8"]({"themis": spanning(2, 2), "prometheus": prometheus}).outcome

    assert [outcome(spanning(*ends)) for ends in ((4, 6), (1, 2), (1, 4))] == THREE
    assert outcome(spanning(np.nan, np.nan)) == "inconclusive"
    assert rules["bs8"]({"pocket": spanning(4, 6)}).outcome == "not run"


def knockouts(effect):
    """Eight layers of four heads. `effect` gets the table."""
    cells = pd.DataFrame(itertools.product(range(8), range(4)), columns=["layer", "head"])
    return ROWS.merge(cells, how="cross").assign(effect=effect, corrupt=0, patched=effect)


def test_bs9(rules, study):
    yes = knockouts(lambda t: 0.1 + ((t.layer < 4) == (t.criterion == "Adequacy")))
    no = knockouts(lambda t: 0.1 + ((t.layer < 4) != (t.criterion == "Adequacy")))
    rule = partial(rules["bs9"], study)
    assert [rule(split(study, no, yes, count)).outcome for count in (0, 20, 10)] == THREE
    merely_louder = knockouts(lambda t: (1 + t.layer) * (1 + (t.criterion == "Adequacy")))
    assert rule(merely_louder).outcome != "holds"
    few = yes[(yes.criterion == "Adequacy") | yes.document_id.isin(ROWS.document_id.unique()[:9])]
    assert rule(few).reason == "fewer than 40 pairs of Readability pass the filters"
    null = rules["bs9"](study.null("shuffled"), *jl.nulls.shuffled_criteria(yes, "pair_id")[:5])
    assert rule(yes).against(null).specific == "true"


def test_bs10(rules, study):
    yes, no = (knockouts(lambda t, n=n: 0.1 - (t.layer == n)) for n in (6, 1))
    rule = partial(rules["bs10"], study, crystal=6)
    assert [rule(table).outcome for table in (yes, no)] == THREE[:2]
    assert rule(split(study, no, yes, 11)).outcome == "inconclusive"
    for layer, outcome in ((5, "differs"), (6, "holds")):  # a tenth of 8 layers is under one
        assert (
            rule(knockouts(lambda t, n=layer: 0.1 * (t.layer < 2) + (t.layer == n))).outcome
            == outcome
        )


def test_bs11(rules, study):
    table = study.halves(ROWS)[1].merge(pd.DataFrame({"group": ["chosen", "random"]}), how="cross")
    table["edits"] = np.where(table.criterion == "Adequacy", "subtle", "other")

    def missing(where):
        gaps = table.assign(intact_clean=5, intact_corrupt=3, corrupt=3, rating_mass=0.9)
        return gaps.assign(clean=np.where(table.eval(where), 3, 4))

    rule = partial(rules["bs11"], study, subtle_pairs=GOOD)
    yes, no = (missing(f"edits == 'subtle' and group == '{h}'") for h in ("chosen", "random"))
    assert outcomes(study, rule, yes, no) == THREE
    assert rules["bs11"](study, no, GOOD[:5]).reason.startswith("5 pairs")
    assert rule(yes).specific == "true"
    assert rule(missing("group == 'chosen'")).outcome == "inconclusive"  # a tie decides nothing
    assert "at the ceiling" in rule(missing("edits == 'subtle'")).reason
    assert "at the floor" in rule(missing("edits == 'other'")).reason
    assert "leaves only 10% of the probability" in rule(yes.assign(rating_mass=0.1)).reason


def test_a_subtle_edit_is_one_word_for_another_on_adequacy(rules, pairs):
    assert [rules["is_subtle"](pair) for pair in pairs] == [True, True, False, False]
    assert not rules["is_subtle"](replace(pairs[0], criterion="Readability"))


def test_bs12(rules, study):
    study.words = {"quality words": [1], "neutral words": [2]}
    quality, neutral = (lens([0.1, 0.1, 0.5, 0.2], [top] * 4, [top] * 4) for top in (1, 2))
    assert outcomes(study, lambda t: rules["bs12"](study, t, 2), quality, neutral) == THREE
    assert rules["bs12"](study, quality, 1).outcome == "differs"
    assert "never reach" in rules["bs12"](study, quality.assign(prob=quality.prob / 1e4), 2).reason


def test_each_claim_with_a_digit_task_is_set_against_it(rules, study):
    study.words = {"quality words": [1], "neutral words": [2]}
    late, mass = effects([0, 0, 0.5, 0.5], [0.5, 0.5, 0, 0]), [0.01] * 6 + [0.9] * 3
    cases = [
        (rules["bs1"], STAGED, effects([0.1, 0.1, 0, 0], [0.3, 0, 1, 1])),
        (rules["bs2"], STAGED, late),
        (rules["bs3"], *(lens(mass, tops, tops) for tops in ([3] * 9, [1] * 7 + [2, 3]))),
        (rules["bs6"], effects([], [0, 0.3]), effects([], [0, 0.01])),
        (
            partial(rules["bs10"], crystal=6),
            *(knockouts(lambda t, n=n: 0.1 - (t.layer == n)) for n in (6, 1)),
        ),
        (
            partial(rules["bs12"], crystal=2),
            *(lens([0.1, 0.1, 0.5, 0.2], [n] * 4, [n] * 4) for n in (1, 2)),
        ),
        (partial(rules["bs13"], crystal=1), effects([1, 0, 0, 0], [0, 1, 0, 0]), STAGED),
    ]
    for rule, yes, no in cases:
        assert specificities(rule, study, yes, no) == ["true", "false"]
