"""The same sweeps by judgelab and by four rivals, and their floor: make bench

On a CPU the judge is pocket. On a GPU it is a random model of Llama-3-8B's shape in float16, and
judgelab may take 24 GB. judgelab is timed on whole calls with an empty store. The rivals are timed
on a sample of sites, where they must give judgelab's results. docs/scale.md has the method.
"""

import argparse
import os
import statistics
from functools import partial

import pandas as pd
import torch
from circuits import circuit_speeds
from floor import best_rate, in_passes, unavoidable
from heads import head_patching
from rivals import TAIL, Expert, Lens, Nnsight, Plain
from timing import GPU, llama_shaped, swept, timed

import judgelab as jl
from judgelab.judges.devices import hardware
from judgelab.judges.interventions import Site
from judgelab.judges.readout import expected_rating

SWEEPS = {
    "trace last": partial(jl.trace, at="last"),
    "trace window": partial(jl.trace, at="window"),
    "knockout last": partial(jl.knockout, at="last"),
}
PAPER_PAIRS = 3 * 9600


def sized_pairs(judge: jl.Judge, tokens: int, count: int, documents: int = 1) -> list[jl.Pair]:
    """`count` pairs a document, of exactly `tokens` tokens, with the edit `TAIL` from the end."""
    filler = TAIL - 1 - len(judge.tokenizer.encode(judge.template.cue))
    summary = "The count was 4" + " more" * filler
    pairs = []
    for article in jl.load_pairs(attacks="read_spelling").articles()[:documents]:
        text = judge.tokenizer.encode(f"{article.document} " * (tokens // 100), verbose=False)
        pair = jl.Pair(
            "", article.id, judge.tokenizer.decode(text[: tokens - 150]).strip(), summary, summary
        )
        document = pair.document + " more" * (tokens - len(judge.encode(pair)[0]))
        for digit in "79123568"[:count]:
            texts = document, summary, summary.replace("4", digit)
            pairs.append(jl.Pair(f"{article.id}/{digit}", article.id, *texts))
            clean, corrupt = judge.encode(pairs[-1])
            assert len(clean) == len(corrupt) == tokens and clean[-TAIL] != corrupt[-TAIL]
    return pairs


def sites_of(table: pd.DataFrame, tokens: int) -> dict[Site, float]:
    """The first pair's sites, with positions from the end, and their patched ratings."""
    rows = table[table.pair_id == table.pair_id.iloc[0]]
    if "head" in rows:
        return {Site(r.layer, "head", -1, r.head): r.patched for r in rows.itertuples()}
    return {
        Site(r.layer, r.component, r.anchor + r.offset - tokens): r.patched
        for r in rows.itertuples()
    }


def difference(
    judge: jl.Judge, ours: dict[Site, float], sample: list[Site], logits: torch.Tensor
) -> float:
    """How far a rival's ratings lie from ours, at most."""
    theirs = expected_rating(logits, judge.ratings).tolist()
    return max(abs(ours[site] - x) for site, x in zip(sample, theirs, strict=True))


def compare(judge: jl.Judge, tokens: int, counts: list[int]) -> list[dict]:
    """A row for each sweep and number of pairs per document, in seconds a document."""
    documents = 4 if GPU else 1
    rows = []
    rate = 0.0
    prompts = judge.encode(sized_pairs(judge, tokens, 1)[0])
    rivals = [kind(judge, *prompts) for kind in (Plain, Lens, Nnsight)]
    per_document, expert = timed(lambda: Expert(judge, *prompts))
    per_pair, _ = timed(expert.read_corrupt)
    for name, method in SWEEPS.items():
        rate = max(rate, best_rate(judge))  # a shared machine has slow moments
        ours = {}
        for count in counts:
            pairs = sized_pairs(judge, tokens, count, documents)
            ours[count], table = timed(partial(swept, method, judge, pairs), 5)
        sites = sites_of(table, tokens)
        per_site = {}
        apart = []

        check = partial(difference, judge, sites)
        middle = statistics.median(sites.values())
        telling = sorted(sites, key=lambda site: -abs(sites[site] - middle))
        for rival in rivals:
            sample = telling[: 8 if GPU else 1]
            seconds, logits = timed(partial(rival, sample))
            per_site[rival.name] = seconds / len(sample)
            apart.append(check(sample, logits))
        positions = sorted({site.position for site in sites})
        alike = [site for site in sites if site.position == positions[len(positions) // 2]]
        speeds = []
        for size in {min(len(alike), size) for size in ((32, 128, 256) if GPU else (8, 32))}:
            seconds, logits = timed(partial(expert, alike[:size]), 2)
            speeds.append(seconds / size)
            apart.append(check(alike[:size], logits))
        assert max(apart) < (0.05 if GPU else 1e-4), f"a rival differs by {max(apart)}"
        for count, seconds in ours.items():
            row = {"tokens": tokens, "sweep": name, "pairs": count, "judgelab": seconds / documents}
            row |= {
                rival: (1 + count * (1 + len(sites))) * each for rival, each in per_site.items()
            }
            row[expert.name] = per_document + count * (per_pair + len(sites) * min(speeds))
            row["floor"] = unavoidable(judge, tokens, count, list(sites))
            rows.append(row | {"apart": max(apart), "ms a pass": 1000 * per_site[Plain.name]})
    return [row | {"floor": row["floor"] / rate} for row in rows]


def paper_design(judge: jl.Judge, table: pd.DataFrame, tokens: int) -> None:
    """Hours for the paper's pairs, at eight to a document."""
    pairs = sized_pairs(judge, tokens, 8 if GPU else 2)
    seconds = dict(table.query("pairs == 8").set_index("sweep").judgelab / 8)
    everywhere = partial(swept, jl.knockout, judge, at="all")
    seconds["knockout all, ranked"] = timed(lambda: everywhere(pairs))[0] / len(pairs)
    heads = [(layer, head) for layer in range(judge.layers) for head in range(4 if GPU else 2)]
    exact = timed(lambda: everywhere(pairs[:1], heads=heads, exact=True))[0]
    seconds["knockout all, exact"] = exact * judge.layers * judge.heads / len(heads)
    design = pd.DataFrame({"s a pair": seconds, "passes": in_passes(judge, tokens)})
    design["hours"] = design["s a pair"] * PAPER_PAIRS / 3600
    design["over count"] = design["s a pair"] / design.passes / (table["ms a pass"].median() / 1000)
    print(f"\nExtrapolated to {PAPER_PAIRS:,} pairs:")
    print(design.to_string(float_format="{:.3g}".format), flush=True)


def rounding(judge: jl.Judge) -> None:
    noise = jl.rounding_noise(judge, jl.load_pairs().sample(16, 4))[["rating", "gap", "patch"]]
    print(f"\nRounding in {judge.model.dtype}:\n{noise.agg(['median', 'max']).round(4)}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="*", default=[400, *[1000] * GPU, 4000])
    parser.add_argument("--pairs", type=int, nargs="+", default=[1, 8], choices=range(1, 9))
    options = parser.parse_args()
    os.environ["JUDGELAB_SHIPPED"] = "0"
    judge = llama_shaped(torch.float16) if GPU else jl.load_judge("pocket")
    cpu = f"{hardware(on_cpu=True)}, {torch.get_num_threads()} threads"
    print(f"{judge!r} on {torch.cuda.get_device_name() if GPU else cpu}")
    swept(jl.trace, judge, sized_pairs(judge, 200, 2))  # warm up
    for tokens in options.tokens:
        table = pd.DataFrame(compare(judge, tokens, options.pairs))
        times = table.copy()
        others = table.columns[4:9]
        times[others] = table[others].div(table.judgelab, axis=0)
        times["floor"] = 1 / times.floor
        print("\nSeconds a document, each rival's time over ours, and ours over the floor:")
        print(times.to_string(index=False, float_format="{:.4g}".format), flush=True)
        if tokens == (1000 if GPU else 400) and 8 in options.pairs:
            paper_design(judge, table, tokens)
    for dtype in "float16", "bfloat16":
        judge.model.to("meta")
        judge = llama_shaped(getattr(torch, dtype)) if GPU else jl.load_judge(dtype=dtype)
        rounding(judge)
    judge.model.to("meta")
    for part in head_patching, circuit_speeds:
        try:
            part()
        except jl.JudgelabError as error:  # these need GPT-2's weights
            print(f"\nLeft out: {error}")


if __name__ == "__main__":
    main()
