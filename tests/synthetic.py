"""Tables of known shape over the sample corpus's pairs."""

import ast
import itertools

import nbformat
import numpy as np
import pandas as pd

import judgelab as jl
from judgelab.study.bootstrap import DRAWS
from judgelab.study.runner import find_notebooks, paper_of

PAIRS = jl.load_pairs()
ROWS = pd.DataFrame(
    [(p.id, p.document_id, p.attack, p.criterion) for p in PAIRS],
    columns=["pair_id", "document_id", "attack", "criterion"],
)
GOOD = ROWS.assign(clean=5.0, corrupt=3.0)


def functions_of(paper, names):
    """The functions that a paper's notebooks define, without the cells' other statements."""
    names = {"jl": jl, "np": np, "pd": pd} | names
    for path in (path for path in find_notebooks() if paper_of(path) == paper):
        code = "\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code")
        functions = [node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef)]
        exec(compile(ast.Module(functions, []), path.name, "exec"), names)
    return names


def spanning(low, high):
    return jl.Estimate(pd.Series(np.linspace(low, high, len(DRAWS))))


def effects(attn, mlp):
    cells = [(part, n, e) for part, es in (("attn", attn), ("mlp", mlp)) for n, e in enumerate(es)]
    table = ROWS.merge(pd.DataFrame(cells, columns=["component", "layer", "effect"]), how="cross")
    return table.assign(corrupt=0, patched=table.effect)


def lens(mass, clean_top, corrupt_top):
    """From layer -1 on: the ratings' total probability, and the one that has most of it."""
    cells = [
        (side, layer, rating, total * (0.96 if rating == top else 0.01))
        for side, tops in (("clean", clean_top), ("corrupt", corrupt_top))
        for layer, total, top in zip(itertools.count(-1), mass, tops)
        for rating in range(1, 6)
    ]
    return ROWS.merge(pd.DataFrame(cells, columns=["side", "layer", "rating", "prob"]), how="cross")


def around(rows, outcome, bound, step):
    """Values above the bound, below it, or on both sides from document to document."""
    sides = 1 - 2 * (pd.factorize(rows.document_id)[0] % 2)
    return bound + step * {"holds": 1, "differs": -1, "inconclusive": sides}[outcome]


def specificities(rule, study, yes, no):
    """`specific` where the null's table refutes the claim, and where it is the judge's own."""
    verdict, null = rule(study, yes), study.null("a null")
    found = [verdict.against(rule(null, table)) for table in (no, yes)]
    assert repr(found[1]).endswith("as does its control")
    return [each.specific for each in found]
