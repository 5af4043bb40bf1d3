"""Tables in which the criteria mean nothing, for the nulls of Beyond Scores."""

from random import Random

import pandas as pd

DEALS = 30


def shuffled_criteria(table: pd.DataFrame, by: str) -> list[pd.DataFrame]:
    """Copies of `table`, with its criteria dealt out anew among the values of the column `by`.

    Each criterion keeps its number of them. A deal that happens to be the true one is left out.
    """
    true, rng = table.groupby(by).criterion.first(), Random(0)
    deals = (pd.Series(rng.sample(list(true), len(true)), true.index) for _ in range(DEALS))
    dealt = [table.assign(criterion=table[by].map(d)) for d in deals if list(d) != list(true)]
    return dealt or [table[:0]]
