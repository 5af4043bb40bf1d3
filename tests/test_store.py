"""What is stored, what is trusted, and what is computed again."""

from dataclasses import replace

import pandas as pd
import pytest

import judgelab as jl
from judgelab.methods import score as scoring
from judgelab.sweep import shipped
from judgelab.sweep import store as shards


def computed(table):
    return table.attrs["sources"].get("computed here", 0)


def test_only_new_pairs_are_computed(judge, pairs):
    first = jl.trace(judge, pairs[:3], min_gap=0)
    assert computed(jl.trace(judge, pairs, min_gap=0)) == 1
    again = jl.trace(judge, pairs[:3], min_gap=0)
    assert (computed(first), computed(again)) == (3, 0)
    pd.testing.assert_frame_equal(first, again)


def test_all_that_decides_a_result_is_in_its_key(judge, pairs):
    pair = pairs[0]
    jl.trace(judge, pair, min_gap=0)
    for field in ("document", "summary", "corrupted"):
        assert computed(jl.trace(judge, replace(pair, **{field: "Other."}), min_gap=0)) == 1
    assert computed(jl.trace(judge, replace(pair, criterion="Readability"), min_gap=0)) == 1
    assert computed(jl.trace(judge.with_template("plain"), pair, min_gap=0)) == 1
    assert computed(jl.trace(judge, pair, min_gap=0, layers=[1])) == 1
    judge.model.model.layers[1].mlp.up_proj.weight[3, 3] += 0.01
    assert computed(jl.trace(judge, pair, min_gap=0)) == 1
    judge.model.double()
    assert computed(jl.trace(judge, pair, min_gap=0)) == 1
    renamed = jl.trace(judge, replace(pair, id="renamed"), min_gap=0)
    assert (computed(renamed), set(renamed.pair_id)) == (0, {"renamed"})


def test_an_interrupted_sweep_keeps_what_it_finished(judge, pairs, monkeypatch):
    compute = scoring._compute

    def stopping(runner, pair):
        if pair.id == "not":
            raise KeyboardInterrupt
        return compute(runner, pair)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scoring, "_compute", stopping)
        jl.score(judge, pairs)
    assert computed(jl.score(judge, pairs)) == 1


def test_pairs_that_another_run_stores_meanwhile_are_kept(judge, pairs, monkeypatch):
    compute = scoring._compute

    def overtaken(runner, pair):
        if pair.id == pairs[0].id:
            jl.score(judge, pairs[1])
        return compute(runner, pair)

    monkeypatch.setattr(scoring, "_compute", overtaken)
    jl.score(judge, pairs[0])
    assert computed(jl.score(judge, pairs[:2])) == 0


def test_a_failed_write_leaves_the_old_shard_whole(cache, monkeypatch):
    def half(table, path, **_):
        path.write_bytes(b"PAR1")
        raise OSError("disk full")

    store = shards.Store(cache)
    store.put("sweep", "document", pd.DataFrame({"x": [1]}))
    monkeypatch.setattr(shards.pq, "write_table", half)
    with pytest.raises(jl.JudgelabError, match="disk full"):
        store.put("sweep", "document", pd.DataFrame({"x": [2]}))
    assert store.get("sweep", "document").x.tolist() == [1]
    assert len(list((cache / "sweep").iterdir())) == 1


def test_a_damaged_shard_is_computed_again_and_a_newer_one_refused(
    judge, pairs, cache, monkeypatch
):
    jl.score(judge, pairs[0])
    next(cache.glob("*/*.parquet")).write_bytes(b"junk")
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="damaged"):
        patch.setattr(shards, "FORMAT", 2)
        assert computed(jl.score(judge, pairs[0])) == 1
    with pytest.raises(jl.JudgelabError, match=r"format 2.*Upgrade"):
        jl.score(judge, pairs[0])


def test_shipping_a_part_keeps_the_other_sweeps(judge, pairs, cache, monkeypatch):
    folder = cache.parent / "results"
    jl.score(judge, pairs[0])
    shipped.ship(shards.Store(cache), folder)
    monkeypatch.setenv("JUDGELAB_CACHE", str(cache.parent / "other"))
    jl.lens(judge, pairs[0], min_gap=0)
    for partial, sweeps in (True, "lens score"), (False, "lens"):
        (written,) = shipped.ship(shards.Store.default(), folder, partial)
        assert sorted(p.name.split("-")[0] for p in folder.glob("*.parquet")) == sweeps.split()
        assert written.name.startswith("lens")


def test_a_partial_store_keeps_the_other_pairs_of_its_sweep(judge, pairs, cache, monkeypatch):
    folder = cache.parent / "results"
    for name, part in (("first", pairs[:2]), ("second", pairs[1:3])):
        monkeypatch.setenv("JUDGELAB_CACHE", str(cache.parent / name))
        jl.score(judge, part)
        shipped.ship(shards.Store.default(), folder, partial=name == "second")
    (file,) = folder.glob("*.parquet")
    assert shards.read_table(file).key.value_counts().tolist() == [1, 1, 1]


def test_a_shipped_table_is_used_only_if_a_live_pair_matches(judge, pairs, cache, monkeypatch):
    folder = cache.parent / "results"
    live = jl.score(judge, pairs)
    shipped.ship(shards.Store(cache), folder)
    monkeypatch.setattr(shipped, "SHIPPED", folder)

    def with_empty_store(name):
        monkeypatch.setenv("JUDGELAB_CACHE", str(cache.parent / name))
        return jl.score(judge, pairs)

    trusted = with_empty_store("trusting")
    pd.testing.assert_frame_equal(trusted, live)
    assert "4 precomputed, and spot-checked here" in jl.account(trusted)

    with monkeypatch.context() as patch:
        patch.setenv("JUDGELAB_SHIPPED", "0")
        assert computed(with_empty_store("reproducing")) == 4

    (path,) = folder.glob("*.parquet")
    shards.write_table(shards.read_table(path).eval("clean_expected = clean_expected + 0.1"), path)
    with pytest.warns(UserWarning, match="does not match"):
        assert computed(with_empty_store("doubting")) == 4
