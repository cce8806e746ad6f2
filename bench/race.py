"""The trainer, with and without --compile, beside compiled DDP: their speeds and their losses."""

import tempfile
from pathlib import Path

import numpy as np

from bench.contest import Contest
from bench.throughput import verdict

ON_GPUS = ("gpt2", "llama", "vit_b", "resnet50")
GPU_TARGET = 1.1
GPU_STEPS = 12  # of a round
# Dropout masks and rounding differ between the sides, and later steps amplify that.
COMPARED_STEPS, MOST_LOSS_GAP = 10, 0.03


def loss_gap(ours: list[float], theirs: list[float]) -> float:
    """The largest relative difference over the first steps, or NaN if any loss is."""
    return float(np.max(np.abs(np.divide(ours[:COMPARED_STEPS], theirs[:COMPARED_STEPS]) - 1)))


def race(contest: Contest, repeats: int) -> bool:
    contest.export()
    outcomes = contest.rounds(("trainer", "with --compile", "compiled"), repeats)
    peer = outcomes["compiled"]
    print(f"  {'':<16}{'samples/s':>10}{'first start':>13}{'last start':>12}{'loss gap':>10}")
    agree = True
    for side, found in outcomes.items():
        gap = loss_gap(found[0].losses, peer[0].losses)
        agree &= gap <= MOST_LOSS_GAP
        target = GPU_TARGET if contest.device == "cuda" and side == "with --compile" else None
        print(
            f"  {side:<16}{contest.rate(found):>10.1f}{found[0].seconds_to_start:>11.0f} s"
            f"{found[-1].seconds_to_start:>10.0f} s{gap:>10.2%}"
            f"  {verdict(contest.rate(found) / contest.rate(peer), target)}"
        )
    print(f"  the losses {'agree' if agree else 'DISAGREE'}, within {MOST_LOSS_GAP:.0%}", flush=True)
    return agree


def report(device: str, names: list[str], ranks: int, repeats: int) -> bool:
    """Returns whether all losses agree."""
    agree = True
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            if device == "cuda":  # which is steady, and slow to start on, so one run has all rounds
                agree &= race(Contest(Path(scratch), name, device, ranks, repeats * GPU_STEPS), 1)
            else:
                agree &= race(Contest(Path(scratch), name, device, ranks), repeats)
    return agree
