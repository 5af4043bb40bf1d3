"""The import rule of docs/development.md, and heavy libraries that load late."""

import ast
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

import judgelab
from judgelab.paths import NOTEBOOKS

PACKAGE = Path(judgelab.__file__).parent
CORE = ["corpus", "attacks", "judges", "engine", "sweep", "methods"]
FEATURES = ["circuits", "bias", "auditing", "training"]
PLAIN = ["environment", "errors", "files", "folders", "paths"]


def imported(source):
    """Each module of ours that the code imports from, wherever the import stands."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("judgelab"))
        elif isinstance(node, ast.ImportFrom) and (node.level or "judgelab" in node.module):
            yield node.module


def folders_used_by(folder):
    sources = [path.read_text(encoding="utf-8") for path in (PACKAGE / folder).rglob("*.py")]
    assert sources
    return {name.partition(".")[2].split(".")[0] for text in sources for name in imported(text)}


def test_every_folder_has_its_place():
    folders = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert folders == {*CORE, *FEATURES, "study", "plots"}


@pytest.mark.parametrize("folder", CORE)
def test_the_core_imports_only_the_core(folder):
    assert folders_used_by(folder) <= {*CORE, *PLAIN}


@pytest.mark.parametrize("folder", FEATURES)
def test_a_feature_imports_another_only_by_its_public_names(folder):
    assert folders_used_by(folder) & set(FEATURES) == {folder}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_imports_no_submodule(path):
    code = "\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code")
    assert set(imported(code)) == {"judgelab"}
    attributes = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Attribute))
    used = {node.attr for node in attributes if getattr(node.value, "id", "") == "jl"}
    assert used <= set(judgelab.__all__)


def loaded_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


@pytest.mark.parametrize(
    "code",
    [
        "import judgelab",
        "from judgelab.cli import main\ntry: main(['--help'])\nexcept SystemExit: pass",
    ],
)
def test_starting_loads_no_heavy_library(code):
    assert not loaded_after(code) & {"torch", "matplotlib", "pandas", "transformers"}


def test_a_score_needs_no_feature_no_plot_and_no_transformer_lens():
    loaded = loaded_after(
        "import judgelab as jl; jl.score(jl.load_judge('tiny'), jl.load_pairs()[0])"
    )
    assert not loaded & {"transformer_lens", "matplotlib", *(f"judgelab.{f}" for f in FEATURES)}


def test_every_public_name_loads():
    """The modules go first, since loading any other name may import them by the way."""
    names = ["stages", "heads", *judgelab.__all__]
    assert "judgelab.study.stages" in loaded_after(
        f"import judgelab; [getattr(judgelab, name) for name in {names}]"
    )
