"""The transformer preset beside the same recipe in PyTorch: held-out perplexity, and tokens a second."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from bench.throughput import TUNED_ALLOCATOR, real_data, torchrun, train, verdict

EPOCHS = 2  # on WikiText-2's validation split, the model overfits after that
WARMUP_STEPS = 10
TOKENS_PER_STEP = 2 * 32 * 32


def rate_of(times: list[float]) -> float:
    return TOKENS_PER_STEP * (len(times) - 1 - WARMUP_STEPS) / (times[-1] - times[WARMUP_STEPS])


def ours(datadir: Path, scratch: Path, seed: int) -> tuple[float, float]:
    flags = {"experiment": "transformer", "device": "cpu", "mode": "train_and_post_eval", "log_steps": 1}
    *steps, last = train(scratch / "run", 2, datadir=datadir, num_epochs=EPOCHS, seed=seed, **flags)
    return last["perplexity"], rate_of([line["time"] for line in steps])


def theirs(datadir: Path, scratch: Path, seed: int, variant: str) -> tuple[float, float]:
    script = ["-m", "bench.language_ddp", datadir, scratch / "result.json", EPOCHS, seed, variant]
    variables = os.environ | TUNED_ALLOCATOR | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [*torchrun(2), *map(str, script)], env=variables, check=True, capture_output=True, timeout=1800
    )
    result = json.loads((scratch / "result.json").read_text())
    return result["perplexity"], rate_of(result["times"])


def report(repeats: int) -> None:
    datadir = real_data("wikitext-2")
    print(f"\ntransformer: {EPOCHS} epochs on WikiText-2's valid split, judged on its test split")
    results: dict[str, list[tuple[float, float]]] = {"trainer": [], "tuned": [], "compiled": []}
    for seed in range(1, repeats + 1):
        for variant, found in results.items():
            with tempfile.TemporaryDirectory() as name:
                place = (datadir, Path(name), seed)
                found.append(ours(*place) if variant == "trainer" else theirs(*place, variant))
            print(
                f"  seed {seed}  {variant:<10}perplexity {found[-1][0]:.1f}{found[-1][1]:>8.0f} tokens/s",
                flush=True,
            )
    perplexity, rate = (
        {name: median(run[i] for run in runs) for name, runs in results.items()} for i in (0, 1)
    )
    gap = perplexity["trainer"] / perplexity["tuned"] - 1
    outcome = "met" if abs(gap) <= 0.03 else "MISSED"
    print(f"perplexity against PyTorch's: {gap:+.1%} (target within 3%: {outcome})")
    print(f"speed against hand-tuned: {verdict(rate['trainer'] / max(rate['tuned'], rate['compiled']), 1.1)}")
