"""Tables of known shape over the sample corpus's pairs, and the notebooks' code as plain Python."""

import ast
import itertools
import runpy

import nbformat
import numpy as np
import pandas as pd

import judgelab as jl
from judgelab.study.runner import find_notebooks

PAIRS = jl.load_pairs()
ROWS = pd.DataFrame(
    [(p.id, p.document_id, p.attack, p.criterion) for p in PAIRS],
    columns=["pair_id", "document_id", "attack", "criterion"],
)
GOOD = ROWS.assign(clean=5.0, corrupt=3.0)


def code_of(number, skip=()):
    (path,) = find_notebooks(number)
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    return "\n".join(c.source for c in cells if set(skip).isdisjoint(c.metadata.get("tags", ())))


def functions_of(number, **names):
    """The functions that a notebook defines, without its other statements."""
    names = {"jl": jl, "np": np, "pd": pd} | names
    functions = [n for n in ast.parse(code_of(number)).body if isinstance(n, ast.FunctionDef)]
    exec(compile(ast.Module(functions, []), number, "exec"), names)
    return names


def run_notebook(number, folder, *changes, skip=()):
    """Run it under smoke in this process, with each (old, new) text changed. Gives its names."""
    code = code_of(number, skip)
    for old, new in [('profile = "laptop"', 'profile = "smoke"'), *changes]:
        assert old in code
        code = code.replace(old, new, 1)
    (script := folder / f"{number}-{abs(hash(code))}.py").write_text(code, encoding="utf-8")
    return runpy.run_path(str(script), {"display": repr})


def spanning(low, high):
    """Draws whose value is the middle."""
    return pd.Series([(low + high) / 2, *np.linspace(low, high, len(jl.DRAWS) - 1)])


def effects(**by_layer):
    """A trace in which every pair has a gap of 2, and each component those effects."""
    cells = [(part, n, e) for part, es in by_layer.items() for n, e in enumerate(es)]
    table = GOOD.merge(pd.DataFrame(cells, columns=["component", "layer", "effect"]), how="cross")
    depth = (table.layer + 1) / table.layer.nunique()
    return table.assign(patched=3 + 2 * table.effect, depth=depth, size=2.0)


def lens(mass, clean_top, corrupt_top):
    """From layer -1 on: the ratings' total probability, and the one that has most of it."""
    cells = [
        (side, layer, rating, total * (0.96 if rating == top else 0.01))
        for side, tops in (("clean", clean_top), ("corrupt", corrupt_top))
        for layer, total, top in zip(itertools.count(-1), mass, tops)
        for rating in range(1, 6)
    ]
    return ROWS.merge(pd.DataFrame(cells, columns=["side", "layer", "rating", "prob"]), how="cross")


def save_a_claim(folder, judge="tiny"):
    from judgelab.study.estimates import as_table
    from judgelab.study.runs import save_estimates

    save_estimates(as_table([{"claim": "BS1", "judge": judge, "value": 1}]), folder)
