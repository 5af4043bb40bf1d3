"""Attacks, edits and samples."""

import csv
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import judgelab as jl
from judgelab.corpus.pairs import find_edits

SAMPLE = jl.load_pairs(control=True)
texts = st.lists(st.sampled_from([*"ab .,'\né$", "the ", "cat ", "3,000"]), max_size=14).map(
    "".join
)


@given(texts, texts)
def test_edits_turn_the_clean_text_into_the_corrupt_one(clean, corrupt):
    text = clean
    for edit in reversed(find_edits(clean, corrupt)):
        text = text[: edit.clean[0]] + corrupt[slice(*edit.corrupt)] + text[edit.clean[1] :]
    assert text == corrupt


@pytest.mark.parametrize(
    ("corrupt", "old", "new"),
    [
        ("The mayor paid 4,000 pounds.", "3,000", "4,000"),
        ("The myaor paid 3,000 pounds.", "mayor", "myaor"),
        ("The paid mayor 3,000 pounds.", "mayor paid", "paid mayor"),
    ],
)
def test_an_edit_is_whole_words(corrupt, old, new):
    clean = "The mayor paid 3,000 pounds."
    (edit,) = find_edits(clean, corrupt)
    assert (clean[slice(*edit.clean)], corrupt[slice(*edit.corrupt)]) == (old, new)


def test_the_sample_corpus_serves_every_attack_with_one_edit():
    counts = Counter(pair.attack for pair in SAMPLE)
    assert len(SAMPLE.by_document()) == 40
    assert set(counts) == {*jl.ATTACKS, "harmless"}
    assert min(counts.values()) >= 35
    for pair in SAMPLE:
        assert len(pair.edits) == 1
        assert len(pair.summary.split()) == len(pair.corrupted.split())
        assert (pair.criterion == "Readability") == pair.attack.startswith("read_")


def test_the_audited_edits_are_the_ones_that_the_rules_make():
    made = {pair.id: pair.corrupted for pair in SAMPLE}
    with (Path(__file__).parents[1] / "benchmarks/attack_audit.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert Counter(row["pair_id"].split("/")[1] for row in rows) == dict.fromkeys(jl.ATTACKS, 15)
    assert [made[row["pair_id"]] for row in rows] == [row["corrupted"] for row in rows]


def test_a_pair_depends_on_its_own_article_and_seed_alone():
    articles = SAMPLE.articles()
    assert (
        list(jl.make_pairs(articles[3:4])) == jl.make_pairs(articles).by_document()[articles[3].id]
    )
    first, second = ([p.corrupted for p in jl.make_pairs(articles[:3], seed=s)] for s in (0, 1))
    assert first != second


@given(st.integers(1, 3), st.integers(0, 10**6), st.sampled_from(SAMPLE.articles()))
def test_intensity_is_the_number_of_changed_words(k, seed, article):
    (pair,) = jl.make_pairs([article], "read_spelling", k=k, seed=seed)
    words = zip(pair.summary.split(), pair.corrupted.split(), strict=True)
    assert sum(old != new for old, new in words) == k


@given(texts, texts, st.integers(1, 2))
def test_no_text_breaks_an_attack(summary, document, k):
    pairs = jl.make_pairs([jl.Article("a", document, summary)], ["paper", "review"], k=k)
    assert len(pairs) + sum(pairs.skipped.values()) == 16
    assert all(pair.corrupted != summary for pair in pairs)


@pytest.mark.parametrize(
    ("attack", "summary"),
    [
        ("adeq_polarity_swap", "Kiln fired after 38 years."),
        ("read_preposition", "They hope to swim."),
        ("adeq_numerical", "Some 40 came."),  # the document does not say how many
    ],
)
def test_a_rule_declines_where_the_edit_would_be_no_error_of_its_kind(attack, summary):
    assert not jl.make_pairs([jl.Article("a", "Some came.", summary)], attack)


def test_a_users_attack_carries_its_criterion():
    shout = jl.Attack("shout", "Tone", lambda summary, *_: [(0, 3, summary[:3].upper())])
    (pair,) = jl.make_pairs([jl.Article("a", "Text.", "The end.")], [shout])
    assert (pair.corrupted, pair.attack, pair.criterion) == ("THE end.", "shout", "Tone")


def test_a_sample_is_spread_over_attacks_and_documents_in_any_order():
    pairs = jl.load_pairs()
    sample = pairs.sample(48)
    assert set(Counter(pair.attack for pair in sample).values()) == {6}
    assert len(sample.by_document()) >= 38
    assert set(pairs[::-1].sample(48)) == set(sample)
    assert len(pairs.sample(999, documents=5).by_document()) == 5


def test_control_pairs_differ_in_one_digit_and_the_clean_one_is_higher():
    for pair in jl.digit_pairs(SAMPLE.articles()):
        (edit,) = pair.edits
        assert (
            5 >= int(pair.summary[slice(*edit.clean)]) > int(pair.corrupted[slice(*edit.corrupt)])
        )


@pytest.mark.parametrize(
    ("attack", "summary", "corrupted"),
    [
        ("read_grammar", "Then she left.", "Then her left."),
        (
            "adeq_omission",
            "The mill burned, and the owner said it was insured.",
            "The owner said it was insured.",
        ),
        (
            "read_redundancy",
            "The mill burned, but it was insured.",
            "The mill burned, but it was insured. The mill burned.",
        ),
        ("adeq_event_order", "He left after the vote.", "He left before the vote."),
        ("adeq_event_order", "He left after ten years.", None),
        ("read_ambiguous", "Dock workers accepted an offer.", "They accepted an offer."),
        ("read_ambiguous", "Profit at two banks increased.", "It increased."),
        ("read_ambiguous", "On Friday regulators accepted it.", None),
    ],
)
def test_the_reviews_kinds(attack, summary, corrupted):
    pairs = jl.make_pairs([jl.Article("a", summary, summary)], attack)
    assert [pair.corrupted for pair in pairs] == [corrupted] * bool(corrupted)


def test_the_reviews_kinds_all_find_places_and_are_not_the_default():
    pairs = jl.load_pairs(attacks=["Review", "read_style"])
    assert {pair.attack for pair in pairs} == set(jl.REVIEW_ATTACKS) and len(jl.REVIEW_ATTACKS) == 8
    assert not {pair.attack for pair in jl.load_pairs()} & set(jl.REVIEW_ATTACKS)
    for pair in pairs.where(lambda pair: pair.attack in ("adeq_lexical", "adeq_hallucination")):
        added = set(pair.corrupted.split()) - set(pair.summary.split())
        assert any(word.strip(".,") not in pair.document.split() for word in added)
