"""See how an LLM judge forms its score."""

from judgelab.auditor import BelowTarget, Report, audit
from judgelab.corpus.answers import Answer, load_answers
from judgelab.corpus.attacks import ATTACKS, REVIEW_ATTACKS, Attack, make_pairs
from judgelab.corpus.cues import Cue, CuedPair, cue_pairs, load_cues
from judgelab.corpus.export import save_pairs
from judgelab.corpus.facts import Fact, load_facts
from judgelab.corpus.load import load_pairs
from judgelab.corpus.pairs import Article, Pair, Pairs
from judgelab.corpus.task_pairs import load_task_pairs
from judgelab.corpus.tasks import TASKS, TaskPair
from judgelab.corpus.writer import Writer, write_pairs
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import Intervention, Site
from judgelab.judges.judge import Judge
from judgelab.judges.load import load_judge
from judgelab.judges.template import Template
from judgelab.methods.activations import Activations, activations
from judgelab.methods.attention import attention
from judgelab.methods.circuit import Circuit, find_circuit, load_circuit
from judgelab.methods.direction import Direction, load_direction
from judgelab.methods.edges import edge_scores, faithfulness, patch_edges, spans
from judgelab.methods.emitted import emitted
from judgelab.methods.estimators import fit_directions
from judgelab.methods.failure import auc, predict_failure
from judgelab.methods.geometry import geometry
from judgelab.methods.injection import inject
from judgelab.methods.knockout import knockout
from judgelab.methods.knowledge import know_without
from judgelab.methods.lens import lens
from judgelab.methods.removal import score_without
from judgelab.methods.rounding import rounding_noise
from judgelab.methods.score import score
from judgelab.methods.states import states
from judgelab.methods.steering import steer
from judgelab.methods.strength import rank_correlation, search_strength, w1
from judgelab.methods.trace import trace
from judgelab.study import circuits, heads, stages
from judgelab.study.bias_study import BiasStudy
from judgelab.study.findings import share
from judgelab.study.intervals import DRAWS, Estimate, argmax, recompute, resample, summarise
from judgelab.study.misses import plant_faults
from judgelab.study.outputs import output_folder
from judgelab.study.profiles import load_profile
from judgelab.study.prose import account, say
from judgelab.study.scorecard import by_paper, find_runs, scorecard, side_by_side
from judgelab.study.study import Study
from judgelab.study.task_study import TaskStudy
from judgelab.study.verdicts import Verdict, accuracy, against_control, gate
from judgelab.views import plot, report, widgets
from judgelab.views.text import show_pair, with_tokens

__all__ = [
    "ATTACKS",
    "DRAWS",
    "REVIEW_ATTACKS",
    "TASKS",
    "Activations",
    "Answer",
    "Article",
    "Attack",
    "BelowTarget",
    "BiasStudy",
    "Circuit",
    "Cue",
    "CuedPair",
    "Direction",
    "Estimate",
    "Fact",
    "Intervention",
    "Judge",
    "JudgelabError",
    "Pair",
    "Pairs",
    "Report",
    "Site",
    "Study",
    "TaskPair",
    "TaskStudy",
    "Template",
    "Verdict",
    "Writer",
    "account",
    "accuracy",
    "activations",
    "against_control",
    "argmax",
    "attention",
    "auc",
    "audit",
    "by_paper",
    "circuits",
    "cue_pairs",
    "edge_scores",
    "emitted",
    "faithfulness",
    "find_circuit",
    "find_runs",
    "fit_directions",
    "gate",
    "geometry",
    "heads",
    "inject",
    "knockout",
    "know_without",
    "lens",
    "load_answers",
    "load_circuit",
    "load_cues",
    "load_direction",
    "load_facts",
    "load_judge",
    "load_pairs",
    "load_profile",
    "load_task_pairs",
    "make_pairs",
    "output_folder",
    "patch_edges",
    "plant_faults",
    "plot",
    "predict_failure",
    "rank_correlation",
    "recompute",
    "report",
    "resample",
    "rounding_noise",
    "save_pairs",
    "say",
    "score",
    "score_without",
    "scorecard",
    "search_strength",
    "share",
    "show_pair",
    "side_by_side",
    "spans",
    "stages",
    "states",
    "steer",
    "summarise",
    "trace",
    "w1",
    "widgets",
    "with_tokens",
    "write_pairs",
]
