"""Imported models of today's families: the trainer beside tuned and compiled DDP, and where its time goes."""

import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bench.contest import WARMUP, Contest, run
from bench.throughput import physical_cores, verdict

NAMES = ("resnet", "depthwise", "convnext", "vit", "decoder", "bert", "unet", "excitation")
LEAST_TARGET, MEAN_TARGET = 1.3, 1.5
PRODUCT_RATE = """
import timeit, torch
a, b = torch.randn(2, 1024, 1024)
print(2 * 1024**3 / min(timeit.repeat(lambda: a @ b, number=1, repeat=50)))
"""


def short_name(span: str) -> str:
    """Without a fused chain's number, and without autograd's wrapping."""
    if node := re.search(r"(\w+?)(Node|::Function)?>$", span):
        return f"{node[1]} backward"
    return re.sub(r"^.* |\.\d+$", "", span)


def profile(contest: Contest) -> Counter[str]:
    """Rank 0's seconds a step, by outermost operator. What lies outside any goes to the step's phase."""
    contest.run("trainer", profile_step=WARMUP + 1, profile_steps=2, profile_operators=True)
    events = json.loads((contest.folder / "run" / f"profile-step-{WARMUP + 1}.json").read_text())[
        "traceEvents"
    ]
    spans = [event for event in events if event["ph"] == "X" and event["pid"] == 0]
    seconds: Counter[str] = Counter()
    enclosing: list[dict[str, Any]] = []
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        enclosing = [outer for outer in enclosing if span["ts"] < outer["ts"] + outer["dur"]]
        if len(enclosing) < 2:
            seconds[short_name(span["name"])] += span["dur"] / 2e6
        if len(enclosing) == 1:
            seconds[short_name(enclosing[0]["name"])] -= span["dur"] / 2e6
        enclosing.append(span)
    return seconds


def compare(contest: Contest, repeats: int, product_rate: float) -> float:
    about = contest.export()
    outcomes = contest.rounds(("trainer", "no own kernels", "tuned", "compiled"), repeats)
    rates = {side: contest.rate(found) for side, found in outcomes.items()}
    for side, rate in rates.items():
        share = rate * about["flops"] / product_rate
        print(f"  {side:<16}{rate:8.1f} samples/s{share:6.0%} of the product rate")
    ratio = rates["trainer"] / max(rates["tuned"], rates["compiled"])
    print(f"  against hand-tuned: {verdict(ratio, LEAST_TARGET)}")
    seconds = profile(contest)
    for name, part in seconds.most_common(10):
        print(f"  {part / seconds.total():6.1%} {name}", flush=True)
    return float(ratio)


def report(repeats: int, names: list[str]) -> None:
    product_rate = physical_cores() * float(
        run([sys.executable, "-c", PRODUCT_RATE], {"OMP_NUM_THREADS": "1"})
    )
    print(f"LibTorch multiplies large matrices at {product_rate / 1e9:.0f} GFLOP/s on these cores")
    ratios = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            ratios.append(compare(Contest(Path(scratch), name), repeats, product_rate))
    print(f"\ngeometric mean: {verdict(geometric_mean(ratios), MEAN_TARGET)}")
