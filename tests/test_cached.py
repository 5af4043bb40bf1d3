"""`jl.cached`: what changes its key, what does not, and what it refuses."""

import runpy
from dataclasses import replace

import pandas as pd
import pytest

import judgelab as jl
from judgelab.sweep import shipped
from judgelab.sweep.store import COMPUTED, STORED, Store

CELL = """
import judgelab as jl
LAYER = 1

def doubled(table):
    return table.assign(effect=2 * table.effect)

@jl.cached
def traced(judge, pairs, at="last"):
    return doubled(jl.trace(judge, pairs, at, layers=[LAYER], min_gap=0))
"""


@pytest.fixture
def define(tmp_path):
    def traced(old="", new=""):
        assert old in CELL
        (path := tmp_path / f"{abs(hash(new))}.py").write_text(CELL.replace(old, new))
        return runpy.run_path(str(path))["traced"]

    return traced


def test_a_table_comes_back_as_it_was_first_given(define, judge, pairs):
    first, again = define()(judge, pairs), define("= 1", "= 1  # a comment")(judge, pairs=pairs)
    pd.testing.assert_frame_equal(first, again, check_exact=True)
    assert (first.attrs["source"], again.attrs["source"]) == (COMPUTED, STORED)
    assert again.attrs["layers"] == judge.layers and again.effect.dtype == float


@pytest.mark.parametrize(
    "change",
    [("LAYER = 1", "LAYER = 2"), ("2 * table", "3 * table"), ('"last"', '"edit"'), ("=0", "=1e-9")],
    ids=["setting", "helper", "default", "code"],
)
def test_a_change_in_the_notebook_is_computed(define, judge, pairs, change):
    define()(judge, pairs)
    assert define(*change)(judge, pairs).attrs["source"] == COMPUTED


def test_other_weights_prompts_texts_and_hooks_are_computed(define, judge, pairs):
    traced = define()
    tables = [traced(judge, pairs), traced(judge.with_template("plain"), pairs)]
    tables.append(traced(judge, [replace(pairs[0], document="Other."), *pairs[1:]]))
    with judge.model.lm_head.register_forward_hook(lambda *_: None), pytest.warns(match="hook"):
        tables += [traced(judge, pairs[:1]), traced(judge, pairs[:1])]
    judge.model.lm_head.weight.mul_(2)
    tables.append(traced(judge, pairs))
    assert {table.attrs["source"] for table in tables} == {COMPUTED}


def test_the_base_of_a_study_has_its_own_tables(define):
    study, traced = jl.TaskStudy("smoke"), define()
    own, base = (traced(each.judge, each.half("pick")) for each in (study, study.of_base()))
    assert base.attrs["judge"] == "tiny-base" and not own.effect.equals(base.effect)


def test_the_table_ships_and_its_steps_do_not(define, judge, pairs, cache, tmp_path, monkeypatch):
    live = define()(judge, pairs)
    (path,) = shipped.ship(Store(cache), tmp_path / "shipped")
    monkeypatch.setattr(shipped, "SHIPPED", path.parent)
    monkeypatch.setenv("JUDGELAB_CACHE", str(tmp_path / "empty"))
    read = define()(judge, pairs)
    pd.testing.assert_frame_equal(read, live)
    assert path.name.startswith("cached-traced") and jl.account(read) == "Source: precomputed."


def test_what_it_cannot_key_or_keep_is_refused(define, judge, pairs):
    with pytest.raises(jl.JudgelabError, match="cannot tell when a object changes"):
        define("LAYER = 1", "LAYER = object()")(judge, pairs)
    with pytest.raises(jl.JudgelabError, match="must return a DataFrame"):
        define("table.assign(effect=2 * table.effect)", "table.effect")(judge, pairs)
