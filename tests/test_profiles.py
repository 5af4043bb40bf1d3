"""Profiles with several judges, and the stored runs."""

import json
import re
import runpy
from dataclasses import replace

import pandas as pd
import pytest

import judgelab as jl
from judgelab.judges import load
from judgelab.judges.tiny import tiny_model, tiny_tokenizer
from judgelab.paths import DATA, ROOT
from judgelab.study import runs
from judgelab.study.estimates import as_table
from judgelab.study.profiles import load_profile
from judgelab.study.runner import find_notebooks, reproduce, run_judges

CHAT = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }} {% endfor %}"


def stand_ins(home):
    """A hub cache with a tiny random model under the id of four of the papers' judges."""
    families = {"themis": "llama", "prometheus": "mistral", "llama-3-8b": "llama"}
    families["gemma-3-12b"] = "gemma3_text"
    for seed, (preset, family) in enumerate(families.items()):
        repo = home / "hub" / f"models--{load.PRESETS[preset]['model'].replace('/', '--')}"
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = CHAT if preset in ("prometheus", "gemma-3-12b") else None
        for part in (tiny_model(family, seed, num_hidden_layers=4), tokenizer):
            part.save_pretrained(repo / "snapshots" / ("0" * 40))
        (repo / "refs").mkdir()
        (repo / "refs/main").write_text("0" * 40)


@pytest.fixture
def offline_papers(tmp_path, monkeypatch):
    stand_ins(tmp_path)
    for name, value in {"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hub"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "cnndm").mkdir()
    articles = jl.load_pairs().articles()[:4]
    for part, field in (("articles", "document"), ("human_responses", "summary")):
        texts = {article.id: getattr(article, field) for article in articles}
        (tmp_path / f"cnndm/cnn_train_{part}.json").write_text(json.dumps(texts))


@pytest.mark.notebooks
def test_the_colab_notebook_hands_back_a_run_to_store(tmp_path, offline_papers, monkeypatch):
    import papermill

    pytest.importorskip("bitsandbytes")
    papermill.execute_notebook(
        ROOT / "colab/paper_quick.ipynb",
        tmp_path / "out.ipynb",
        {"data": str(tmp_path)},
        cwd=tmp_path,
    )
    report = (tmp_path / "judgelab-doctor.txt").read_text()
    assert report.count("\nok ") == 7 and "FAILED" not in report

    publish = runpy.run_path(str(ROOT / "scripts/publish.py"))["take_in"]
    (noted := tmp_path / "provenance.csv").write_text("table,commit,hardware\n")
    monkeypatch.setitem(publish.__globals__, "STORED", tmp_path / "stored")
    monkeypatch.setitem(publish.__globals__, "PROVENANCE", noted)
    monkeypatch.setitem(publish.__globals__, "DATA", tmp_path)
    publish(tmp_path / "run/stored-run.zip")
    stored = runs.read_estimates(tmp_path / "stored/paper-quick").groupby("claim").first()
    assert stored.judge["BS1"] == "themis in nf4" and "not measurable" in stored.outcome["BS1"]
    assert stored.outcome["BS4"] == "not run"
    assert "stored/paper-quick/estimates.csv#BS1" in noted.read_text()


@pytest.mark.notebooks
def test_the_paper_profile_runs_on_stand_ins(tmp_path, offline_papers, capsys):
    # The samples are cut to what CI can afford.
    paper = (DATA / "profiles/paper.toml").read_text(encoding="utf-8")
    paper = re.sub(r"(?m)= (1600|400|200|40)$", "= 6", paper.replace("200_000", "1000"))
    paper = re.sub(r"\[circuits.sets\][^[]*", "", paper.replace("each = 30", "facts = 8"))
    paper = re.sub(r"(?m)^sets = \[.*\n", "", paper.replace("answers = 4500", "answers = 8"))
    (tmp_path / "paper.toml").write_text(paper, encoding="utf-8")

    out = reproduce(
        "03,05,06,09,11,16", str(tmp_path / "paper.toml"), data=str(tmp_path), out=tmp_path / "run"
    )
    outcome = pd.read_csv(out / "estimates.csv").groupby(["claim", "judge"]).outcome.first()
    assert list(outcome["BS8"].index) == ["prometheus", "themis"]
    assert "the base orders" in outcome["BS4", "themis"]
    assert outcome["BS4", "prometheus"].startswith("not run: prometheus has no known base")
    assert outcome["JC4", "gemma-3-12b"].startswith("not measurable")
    unrun = outcome["JC1"].str.startswith("not run")
    assert list(unrun.index[unrun]) == ["gemma-3-27b", "llama-3.1-8b", "qwen2.5-14b", "qwen2.5-7b"]
    assert list(outcome["UJ1"].str.startswith("not run")) == [False, True, True]
    assert "themis (paper)" in (out / "16_summary.ipynb").read_text(encoding="utf-8")
    assert "Departs from the paper: the pairs are not" in capsys.readouterr().out
    assert "Departs from the paper" in (out / "themis/05_heads.ipynb").read_text(encoding="utf-8")


def test_a_judge_that_does_not_fit_is_not_run(tmp_path, monkeypatch):
    from transformers import LlamaConfig

    LlamaConfig(num_hidden_layers=200, hidden_size=65536).save_pretrained(tmp_path / "huge")
    with pytest.raises(jl.JudgelabError, match=r"does not fit: its weights take \d+ GB"):
        jl.load_judge(tmp_path / "huge")
    ran = []
    monkeypatch.setattr("judgelab.study.runner.run_notebooks", lambda *a: ran.append(a[2]) or [])
    judges = [str(tmp_path / "huge"), "tiny"]
    profile = replace(load_profile("smoke"), judge=judges)
    assert run_judges(find_notebooks("01"), tmp_path / "run", profile, {}, {}) == []
    assert ran == [{"judge": "tiny"}]
    (outcome,) = set(runs.read_estimates(tmp_path / "run", judges).outcome)
    assert outcome.startswith("not run") and "does not fit" in outcome


def test_a_profile_gives_each_method_its_template(tmp_path, pairs):
    smoke = (DATA / "profiles/smoke.toml").read_text(encoding="utf-8")
    (tmp_path / "mine.toml").write_text('prompt = "Mine: {document} {summary}"\ncue = " Rating: "')
    path = tmp_path / "profile.toml"
    path.write_text(f'{smoke}\n[templates.tiny]\ntrace = "plain"\nlens = "mine.toml"')
    study = jl.Study(path, pairs=pairs)
    starts = [study.judge_for(m).prompts(pairs[0])[0].text[:5] for m in ("trace", "lens")]
    assert (
        starts == ["Below", "Mine:"] and study.judge.template == study.judge_for("trace").template
    )
    path.write_text(f'{smoke}\n[templates.tiny]\nlense = "plain"')
    with pytest.raises(jl.JudgelabError, match="may give trace, lens, knockout"):
        load_profile(path)


def test_a_departure_goes_when_it_is_mended(tmp_path):
    paper = (DATA / "profiles/paper.toml").read_text(encoding="utf-8")
    own = '[templates."PKU-ONELab/Themis"]\ntrace = "a.toml"\nlens = "a.toml"\nknockout = "a.toml"'
    (tmp_path / "p.toml").write_text(paper.replace('[templates.themis]\ntrace = "themis"', own))
    profile = load_profile(tmp_path / "p.toml")
    every = list(profile.departures.values())
    assert profile.departs(["prometheus"], "mine.csv") == every
    assert profile.departs(["themis"], "xsum_read_tense_int1_200_17.json") == every[2:]


def test_a_profile_without_the_optional_samples_still_loads(tmp_path):
    samples = "score = 9\nlast = 8\nedit = 7\nwindow = 6\ncontrol = 5"
    (tmp_path / "p.toml").write_text(
        f'judge = "tiny"\nmin_gap = 0\ndocuments = 4\n[samples]\n{samples}'
    )
    assert len(jl.Study(tmp_path / "p.toml").sample("heads")) == 9


def test_long_documents_are_counted_and_left_out():
    pairs = jl.load_pairs(max_words=125)
    assert 0 < max(len(pair.document.split()) for pair in pairs) <= 125
    assert pairs.skipped["over 125 words"] == 40 - len(pairs.by_document()) > 0


def test_more_rounds_add_other_errors_and_keep_the_first():
    one, three = (jl.load_pairs(attacks="adeq_coreference", rounds=n) for n in (1, 3))
    assert three[: len(one)] == one and len(three) > len(one)
    assert len({(pair.summary, pair.corrupted) for pair in three}) == len(three)
    assert len(three) + three.skipped["an earlier round's error"] == 3 * len(one)


def test_screening_draws_every_sample_from_the_pairs_that_pass(judge, pairs):
    scores = jl.score(judge, pairs)
    gaps = (scores.clean - scores.corrupt).abs()
    profile = replace(load_profile("laptop"), min_gap=gaps.median(), screen=True)
    screened = jl.Study(profile, judge, pairs)
    wide = set(scores.pair_id[gaps >= gaps.median()])
    for sweep in ("last", "edit", "heads"):
        drawn = {pair.id for pair in screened.sample(sweep)}
        assert drawn <= wide and len(drawn) == min(len(wide), profile.size(sweep))
    assert "Sweeps draw from" in repr(screened)


def test_a_partial_run_replaces_only_its_own_claims_and_tables(tmp_path, monkeypatch):
    store = runpy.run_path(str(ROOT / "scripts/publish.py"))["store"]
    for name, value in {"STORED": tmp_path / "stored", "record": lambda *_: None}.items():
        monkeypatch.setitem(store.__globals__, name, value)
    for name, claims in ("all", ["BS1", "BS2", "BS10"]), ("one", ["BS2"]), ("not run", ["BS1"]):
        rows = as_table({"claim": claim, "judge": "tiny", "outcome": name} for claim in claims)
        (table := tmp_path / f"{name}.parquet").touch()
        store(load_profile("small"), rows, [table], {})
    stored = runs.read_estimates(tmp_path / "stored/small").set_index("claim").outcome
    assert list(stored[["BS1", "BS2", "BS10", "JC1"]]) == ["all", "one", "all", "not run"]
    assert len(list(tmp_path.glob("stored/small/*.parquet"))) == 3


def test_every_shipped_table_has_its_commit_and_hardware():
    noted = pd.read_csv(DATA / "provenance.csv", dtype=str).dropna().table
    files = [*DATA.glob("results/**/*.*"), *DATA.glob("stored/**/*.*")]
    assert {path.relative_to(DATA).as_posix() for path in files} == set(noted.str.partition("#")[0])


def test_unloading_spares_a_judge_that_was_passed_in(judge, pairs):
    own, borrowed = jl.Study("smoke", pairs=pairs), jl.Study("smoke", judge, pairs)
    own.unload()
    borrowed.unload()
    assert own.judge.model.device.type == "meta" != judge.model.device.type
    assert own.of_base().judge.name == "tiny-base"
    with pytest.raises(jl.JudgelabError, match="no known base"):
        borrowed.of_base()
