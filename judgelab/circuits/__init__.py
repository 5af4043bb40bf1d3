"""Judge Circuits: tasks, edge scores and injection. `jl.circuits` selects circuits and controls."""

from judgelab.circuits.controls import random_circuits, random_links, random_nodes
from judgelab.circuits.selection import resampled_links, shared_nodes, smallest

__all__ = [
    "random_circuits",
    "random_links",
    "random_nodes",
    "resampled_links",
    "shared_nodes",
    "smallest",
]
