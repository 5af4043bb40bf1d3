"""The pickers and the playground: in Python, and in JupyterLab under Chromium."""

import html
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest

import judgelab as jl
from judgelab.cli import main
from judgelab.paths import NOTEBOOKS

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")


def test_a_picker_shows_the_rows_that_are_picked(judge, pairs):
    pairs = [replace(pair, attack=pair.document_id) for pair in pairs]
    effects = jl.trace(judge, pairs, min_gap=0)
    picker = jl.widgets.trace_picker(effects)
    for name, value in {"attack": "match", "component": "mlp", "layer": 1}.items():
        picker.controls[name].value = value
    rows = effects.query("attack == 'match' and component == 'mlp' and layer == 1")
    assert f"a pooled effect of {jl.mean_effect(rows)[0]:z.2f} " in picker.caption.value
    assert "over 2 patches" in picker.caption.value

    lens = jl.lens(judge, pairs, min_gap=0)
    picker = jl.widgets.lens_picker(lens)
    picker.controls["layer"].value = -1
    mass = lens.query("side == 'clean' and layer == -1").prob.sum() / len(pairs)
    assert f"{mass:.2g} on clean" in picker.caption.value


def test_the_head_picker_shows_a_users_text_as_text(judge):
    odd = "=FORMULA() <script>alert(1)</script> {braces} {{ templates }} <s>"
    pair = jl.Pair("p", "d", "<img src=x> costs $4.", f"{odd} It is $4.", f"{odd} It is $7 <b>.")
    attention = jl.attention(judge, pair)
    picker = jl.widgets.head_picker(jl.knockout(judge, pair, min_gap=0), attention)
    picker.controls["layer"].value, picker.controls["head"].value = 2, 3
    first = attention.query("side == 'corrupt' and layer == 2 and head == 3").weight.iloc[0]
    assert f"{first:.0%} of its attention on the first token" in picker.caption.value
    assert "↵" in picker.caption.value and "at position" in picker.caption.value
    for page in (picker.caption.value, jl.show_pair(pair)._repr_html_()):
        assert not re.search("<(img|script|s)\\b", page)
        assert odd in html.unescape(re.sub("<[^>]*>", "", page))
    playground = jl.widgets.playground(pair, partial(jl.trace, judge, min_gap=0), [])
    assert playground.controls["summary"].value == pair.corrupted
    assert playground.caption.value.startswith("<p>The clean summary rates")


def test_the_head_picker_keeps_one_scale(judge, pairs):
    knockouts = jl.knockout(judge, pairs, min_gap=0)
    picker = jl.widgets.head_picker(knockouts, jl.attention(judge, pairs[0]))
    ((low, high),) = {picker._draw(layer, 1)[0].axes[0].get_xlim() for layer in range(judge.layers)}
    means = jl.mean_effect(knockouts, ["layer", "head", "attack"]).iloc[0]
    assert low < means.min() < means.max() < high


def test_the_playground_says_when_the_judge_misses_the_error(judge, pairs):
    scores = jl.score(judge, pairs[0]).iloc[0]
    swapped = replace(pairs[0], summary=pairs[0].corrupted, corrupted=pairs[0].summary)
    missed = swapped if scores.clean > scores.corrupt else pairs[0]
    playground = jl.widgets.playground(missed, partial(jl.trace, judge, min_gap=0), [])
    assert "the judge missed it" in playground.caption.value
    assert playground.children.index(playground.caption) < playground.children.index(
        playground.image
    )


@pytest.mark.parametrize(
    ("summary", "message"),
    [(" ", "is empty"), (None, "nothing to trace"), ("word " * 9000, "reads at most")],
    ids=["empty", "mended", "too long"],
)
def test_the_playground_says_why_it_has_no_figure(judge, pairs, summary, message):
    playground = jl.widgets.playground(pairs[0], partial(jl.trace, judge, min_gap=0), [])
    for text, display in ((summary or pairs[0].summary, "none"), ("Another one.", None)):
        playground.controls["summary"].value = text
        playground.button.click()
        assert playground.image.layout.display == display
        assert (message in playground.caption.value) == bool(display)


@contextmanager
def jupyterlab(folder, profile):
    """Serve copies of the notebooks on loopback, and give a function that runs one in Chromium."""
    from playwright.sync_api import expect, sync_playwright

    main(["init", str(folder)])
    for path in NOTEBOOKS.glob("*.ipynb"):
        text = path.read_text(encoding="utf-8").replace('= \\"laptop\\"', f'= \\"{profile}\\"')
        (folder / "notebooks" / path.name).write_text(text, encoding="utf-8")
    token = secrets.token_hex()
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
    ]
    options += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    settings = {"JUPYTER_TOKEN": token, "JUPYTER_PREFER_ENV_PATH": "1"}
    settings |= {f"JUPYTER_{kind}_DIR": str(folder / kind) for kind in ("CONFIG", "RUNTIME")}
    command = [sys.executable, "-m", "judgelab", "lab", "--", *options]
    server = subprocess.Popen(command, cwd=folder, env=os.environ | settings)
    try:
        from jupyter_server.serverapp import list_running_servers

        deadline = time.monotonic() + 120
        while not (found := list(list_running_servers(str(folder / "RUNTIME")))):
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.5)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=BROWSER, args=["--no-proxy-server"]
            )
            expect.set_options(timeout=240_000)

            def run(name, execute=True):
                page = browser.new_page(viewport={"width": 1300, "height": 1000})
                page.set_default_timeout(240_000)
                page.goto(f"{found[0]['url']}doc/tree/notebooks/{name}.ipynb?token={token}")
                page.wait_for_function(
                    "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
                    "?.connectionStatus == 'connected'"
                )
                page.evaluate(GO_TO_THE_WIDGET, execute)
                widget = page.locator(".widget-vbox")
                expect(widget.locator("img")).to_be_visible()
                return widget

            yield run
    finally:
        server.terminate()
        server.wait(60)


# Jupyter trusts a notebook once every cell was run. Until then a picker reopens as a picture.
SAVE_AND_SHUT_DOWN = """async () => {
    const panel = jupyterapp.shell.currentWidget;
    await jupyterapp.commands.execute("notebook:run-all-below");
    await panel.context.save();
    await panel.sessionContext.shutdown();
}"""
GO_TO_THE_WIDGET = """async execute => {
    const notebook = jupyterapp.shell.currentWidget.content;
    const sources = notebook.widgets.map(cell => cell.model.sharedModel.source);
    const index = sources.findIndex(source => source.includes("jl.widgets"));
    notebook.activeCellIndex = index + 1;
    if (execute) await jupyterapp.commands.execute("notebook:run-all-above");
    await notebook.scrollToItem(index, "start");
}"""


def slide(widget, name):
    handle = widget.locator(".widget-slider", has_text=name).locator(".noUi-handle")
    handle.press("ArrowRight" if float(handle.get_attribute("aria-valuenow")) == 0 else "ArrowLeft")


def type_in(widget, name):
    """Another number, in the readout beside the slider."""
    readout = widget.locator(".widget-slider", has_text=name).locator(".widget-readout")
    number = {"edges": "900"}.get(name, "2" if readout.inner_text() == "3" else "3")
    readout.fill(number)
    readout.press("Enter")
    if name == "layer":
        widget.get_by_text(f"Layer {number}: a pooled effect").wait_for()


def choose(widget, name):
    menu = widget.locator(".widget-dropdown", has_text=name).locator("select")
    menu.select_option(index=0 if menu.evaluate("menu => menu.selectedIndex") else 1)


def rewrite(widget, name):
    box = widget.locator("textarea")
    box.fill(f"Nobody {box.input_value()}")
    widget.get_by_role("button", name="Rate and trace").click()
    widget.get_by_role("button", name="Working").wait_for()


ACTIONS = {
    "00_start_here": [(rewrite, "summary")],
    "02_attention_routing": [(choose, "attack"), (choose, "component"), (type_in, "layer")],
    "04_crystallization": [(slide, "layer")],
    "05_heads": [(slide, "layer"), (slide, "head")],
    "08_latent_evaluator": [(choose, "format"), (type_in, "edges")],
    "12_bias_geometry": [(choose, "cue"), (slide, "layer")],
    "13_bias_steering": [(choose, "cue"), (slide, "norm")],
}


def seconds_to_redraw(widget, action, name):
    """Act, and wait until the browser has decoded a picture with other pixels."""
    pixels = """image => {
        if (!image.complete || !image.naturalWidth) return null;
        const canvas = document.createElement("canvas");
        [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
        canvas.getContext("2d").drawImage(image, 0, 0);
        return canvas.toDataURL();
    }"""
    image = widget.locator("img").element_handle()
    before = widget.page.wait_for_function(pixels, arg=image).json_value()
    start = time.perf_counter()
    action(widget, name)
    changed = f"([image, old]) => ![old, null].includes(({pixels})(image))"
    widget.page.wait_for_function(changed, arg=[image, before], polling=50, timeout=60_000)
    return time.perf_counter() - start


@pytest.mark.notebooks
@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_every_control_redraws_its_figure_in_the_browser_and_a_saved_one_reopens(tmp_path):
    with jupyterlab(tmp_path, "smoke") as run:
        for notebook, actions in ACTIONS.items():
            widget = run(notebook)
            for action, name in actions:
                seconds_to_redraw(widget, action, name)
            assert (
                widget.page.locator("[data-mime-type='application/vnd.jupyter.error']").count() == 0
            )
            if notebook == "04_crystallization":
                widget.page.wait_for_timeout(1000)  # the caption follows the picture
                caption = widget.locator(".widget-html").inner_text()
                widget.page.evaluate(GO_TO_THE_WIDGET, False)  # selects the cell after it
                widget.page.evaluate(SAVE_AND_SHUT_DOWN)
            widget.page.close()
        reopened = run("04_crystallization", execute=False)
        assert reopened.locator(".widget-html").inner_text() == caption
        assert reopened.locator("img").evaluate("image => image.decode().then(() => image.width)")
        assert "model not found" not in reopened.page.inner_text("body")
