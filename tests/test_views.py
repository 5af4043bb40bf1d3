"""Figures carry their numbers, and a user's text stays text."""

import matplotlib as mpl
import pandas as pd
import pytest
from synthetic import GOOD, spanning
from synthetic import effects as known_effects

import judgelab as jl
from judgelab.study.outputs import output_folder

HOSTILE = "=SUM(1) <img src=x> $\\frac$"


def test_a_figure_is_saved_with_its_table_and_leaves_the_style_alone(judge, pairs):
    before = dict(mpl.rcParams)
    effects = jl.trace(judge, pairs, min_gap=0).assign(attack=HOSTILE)
    chart = jl.plot.heatmap(effects, rows="attack").save("map")
    folder = output_folder() / "figures"
    assert {path.name for path in folder.iterdir()} == {"map.png", "map.pdf", "map.csv"}
    assert chart._repr_png_().startswith(b"\x89PNG")
    saved = pd.read_csv(folder / "map.csv")
    means = jl.mean_effect(effects, ["component", "layer"]).iloc[0]
    assert saved.effect.tolist() == pytest.approx(means.tolist())
    assert set(saved.attack) == {"'" + HOSTILE}
    assert dict(mpl.rcParams) == before


def test_a_path_with_an_ending_is_the_file_that_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jl.plot.matrix(pd.DataFrame([[1.0]]), "title", "label").save("figs/x.pdf")
    (path,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert path == tmp_path / "figs/x.pdf" and path.read_bytes().startswith(b"%PDF")


def test_a_head_map_leaves_out_cells_that_may_be_zero_and_names_its_method():
    table = known_effects(head=[0.1, 0]).assign(head=0)
    signs = 1 - 2 * (pd.factorize(table.document_id)[0] % 2)
    table["effect"] += (table.layer == 1) * (1 + 50 * signs)
    chart = jl.plot.head_map(table)
    assert chart.axes[0].collections[0].get_clim() == pytest.approx((-0.1, 0.1))
    assert list(chart.table.shown.isna()) == [False, True] and "patching" in chart.get_suptitle()
    assert "removing" in jl.plot.head_map(table.assign(exact=True)).get_suptitle()


def test_each_panel_draws_its_own_boundary_between_two_layers(judge, pairs):
    effects = jl.trace(judge, pairs, min_gap=0)
    chart = jl.plot.effects_by_layer({"a": effects, "b": effects}, boundary={"a": 1, "b": 2})
    drawn = [
        [x.get_xdata()[0] for x in ax.lines if x.get_label() == "boundary"] for ax in chart.axes
    ]
    assert drawn == [[0.5], [1.5]]


def test_a_log_scale_has_readable_labels():
    draws = pd.DataFrame([[1e-6, 1e-3]] * 2)
    chart = jl.plot.curves({"": {"line": draws}}, "title", "probability", yscale="log")
    chart._repr_png_()
    assert "1e\N{MINUS SIGN}04" in [label.get_text() for label in chart.axes[0].get_yticklabels()]


def test_a_users_text_is_escaped_in_every_page(study):
    pair = jl.Pair("p", "d", HOSTILE, f"{HOSTILE} won", f"{HOSTILE} lost", HOSTILE)
    row = jl.Row(HOSTILE, spanning(1, 2), spanning(0, 1), against=HOSTILE)
    for shown in (
        jl.show_pair(pair),
        jl.say(HOSTILE),
        study.report("BS0", row, on=GOOD),
        study.not_run(HOSTILE, "BS00"),
    ):
        page = shown._repr_html_()
        assert "<img" not in page and "&lt;img" in page
        assert page.count("$") == page.count("<span>$</span>")
    assert "<mark>lost</mark>" in jl.show_pair(pair)._repr_html_()


@pytest.mark.parametrize("order", [("full", "empty"), ("empty", "full")])
def test_an_empty_panel_leaves_its_neighbour_a_scale_and_a_legend(judge, pairs, order):
    effects = jl.trace(judge, pairs, min_gap=0)
    tables = {"full": effects, "empty": effects[:0]}
    chart = jl.plot.effects_by_layer({name: tables[name] for name in order})
    chart.draw_without_rendering()
    full, empty = (chart.axes[order.index(name)] for name in ("full", "empty"))
    assert len(full.get_yticklabels()) > 1
    assert full.yaxis.label.get_visible()
    assert empty.get_xticklabels() == empty.get_yticklabels() == []
    assert [text.get_text() for text in chart.legends[0].texts] == ["attention", "MLP"]
