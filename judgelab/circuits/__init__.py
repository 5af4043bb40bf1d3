"""Judge Circuits: tasks, edge scores, circuits and injection. `jl.circuits` has the controls."""

from judgelab.circuits.controls import random_circuits, random_links, random_nodes

__all__ = ["random_circuits", "random_links", "random_nodes"]
