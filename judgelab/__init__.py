"""See how an LLM judge forms its score."""

from judgelab.corpus.attacks import ATTACKS, REVIEW_ATTACKS, Attack, make_pairs
from judgelab.corpus.export import save_pairs
from judgelab.corpus.load import load_pairs
from judgelab.corpus.pairs import Article, Pair, Pairs
from judgelab.corpus.writer import Writer, write_pairs
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.load import load_judge
from judgelab.judges.template import Template
from judgelab.methods.attention import attention
from judgelab.methods.knockout import knockout
from judgelab.methods.lens import lens
from judgelab.methods.removal import score_without
from judgelab.methods.score import score
from judgelab.methods.trace import trace
from judgelab.study import heads, stages
from judgelab.study.intervals import Estimate, argmax, resample
from judgelab.study.prose import account, say
from judgelab.study.scorecard import find_runs, scorecard, side_by_side
from judgelab.study.study import Study
from judgelab.study.verdicts import Verdict, accuracy, against_control, gate
from judgelab.views import plot, widgets
from judgelab.views.text import show_pair, with_tokens

__all__ = [
    "ATTACKS",
    "REVIEW_ATTACKS",
    "Article",
    "Attack",
    "Estimate",
    "Judge",
    "JudgelabError",
    "Pair",
    "Pairs",
    "Study",
    "Template",
    "Verdict",
    "Writer",
    "account",
    "accuracy",
    "against_control",
    "argmax",
    "attention",
    "find_runs",
    "gate",
    "heads",
    "knockout",
    "lens",
    "load_judge",
    "load_pairs",
    "make_pairs",
    "plot",
    "resample",
    "save_pairs",
    "say",
    "score",
    "score_without",
    "scorecard",
    "show_pair",
    "side_by_side",
    "stages",
    "trace",
    "widgets",
    "with_tokens",
    "write_pairs",
]
