"""See how an LLM judge forms its score."""

from judgelab.corpus.attacks import ATTACKS, REVIEW_ATTACKS, Attack, make_pairs
from judgelab.corpus.export import save_pairs
from judgelab.corpus.facts import Fact, load_facts
from judgelab.corpus.load import load_pairs
from judgelab.corpus.pairs import Article, Pair, Pairs
from judgelab.corpus.task_pairs import load_task_pairs
from judgelab.corpus.tasks import TASKS, TaskPair
from judgelab.corpus.writer import Writer, write_pairs
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.load import load_judge
from judgelab.judges.template import Template
from judgelab.methods.attention import attention
from judgelab.methods.circuit import Circuit, find_circuit, load_circuit
from judgelab.methods.edges import edge_scores, faithfulness, patch_edges, spans
from judgelab.methods.injection import inject
from judgelab.methods.knockout import knockout
from judgelab.methods.knowledge import know_without
from judgelab.methods.lens import lens
from judgelab.methods.removal import score_without
from judgelab.methods.score import score
from judgelab.methods.states import states
from judgelab.methods.trace import trace
from judgelab.study import circuits, heads, stages
from judgelab.study.intervals import Estimate, argmax, recompute, resample, summarise
from judgelab.study.prose import account, say
from judgelab.study.scorecard import by_paper, find_runs, scorecard, side_by_side
from judgelab.study.study import Study
from judgelab.study.task_study import TaskStudy
from judgelab.study.verdicts import Verdict, accuracy, against_control, gate
from judgelab.views import plot, widgets
from judgelab.views.text import show_pair, with_tokens

__all__ = [
    "ATTACKS",
    "REVIEW_ATTACKS",
    "TASKS",
    "Article",
    "Attack",
    "Circuit",
    "Estimate",
    "Fact",
    "Judge",
    "JudgelabError",
    "Pair",
    "Pairs",
    "Study",
    "TaskPair",
    "TaskStudy",
    "Template",
    "Verdict",
    "Writer",
    "account",
    "accuracy",
    "against_control",
    "argmax",
    "attention",
    "by_paper",
    "circuits",
    "edge_scores",
    "faithfulness",
    "find_circuit",
    "find_runs",
    "gate",
    "heads",
    "inject",
    "knockout",
    "know_without",
    "lens",
    "load_circuit",
    "load_facts",
    "load_judge",
    "load_pairs",
    "load_task_pairs",
    "make_pairs",
    "patch_edges",
    "plot",
    "recompute",
    "resample",
    "save_pairs",
    "say",
    "score",
    "score_without",
    "scorecard",
    "show_pair",
    "side_by_side",
    "spans",
    "stages",
    "states",
    "summarise",
    "trace",
    "widgets",
    "with_tokens",
    "write_pairs",
]
