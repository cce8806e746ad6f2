"""Peak memory and speed of fine-tuning GPT-2, beside DDP: whole, with recomputation, and with LoRA.

Each part is a process of its own: `python -m bench.memory PART FOLDER`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench.hugging_face import peak_megabytes
from bench.throughput import real_data, torchrun

MODEL, RANKS, STEPS, RATE = "openai-community/gpt2", 2, 3, 5e-5
THIS = ["-m", "bench.memory"]


@dataclass(frozen=True)
class Work:
    title: str
    tokens: int  # on each rank
    lora: bool = False
    recomputes: bool = False
    members: int = 1
    fusion: str = "auto"
    has_peer: bool = True


WORKS = {
    "whole": Work("All weights", 256),
    "recomputed": Work("All weights, recomputed", 1024, recomputes=True),
    "lora": Work("LoRA", 256, lora=True),
    "solo": Work("LoRA, recomputed", 128, lora=True, recomputes=True, has_peer=False),
    "array": Work("8 of those in turn", 128, lora=True, recomputes=True, members=8, has_peer=False),
    "fused": Work(
        "8 of those, fused", 128, lora=True, recomputes=True, members=8, fusion="on", has_peer=False
    ),
}


def pretrained(lora: bool) -> Any:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False).train()
    if not lora:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=8, fan_in_fan_out=True, task_type="CAUSAL_LM"))


def prepare(folder: Path) -> None:
    import torch
    import transformers

    import lockstep

    text = next(real_data("wikitext-2").glob("*valid*")).read_text("utf-8")[:100_000]
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"]
    np.save(folder / "train.npy", ids)
    example, any_length = {"input_ids": torch.tensor(ids[:32]).view(2, -1)}, [{1: torch.export.Dim.AUTO}]
    for lora in (False, True):
        lockstep.export(pretrained(lora), example, folder / f"{lora}.pt2", dynamic_shapes=any_length)


def with_ddp(work: Work, folder: Path) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    plain = pretrained(work.lora)
    if work.recomputes:
        plain.gradient_checkpointing_enable({"use_reentrant": False})
    model = torch.nn.parallel.DistributedDataParallel(plain, gradient_as_bucket_view=True)
    trained = {name: tensor for name, tensor in plain.named_parameters() if tensor.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), RATE, weight_decay=0, fused=True)
    windows = torch.from_numpy(np.load(folder / "train.npy")).unfold(0, work.tokens + 1, work.tokens)
    lines = []
    for ids in windows[dist.get_rank() :: RANKS][:STEPS]:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:]).backward()
        optimizer.step()
        lines.append(json.dumps({"time": time.time()}))
    if dist.get_rank() == 0:
        torch.save([trained, optimizer.state_dict()], "checkpoint.pt")
        Path("metrics.jsonl").write_text("\n".join(lines))
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit


def trainer_command(work: Work, data: str) -> list[str]:
    flags = {
        "experiment": "plain", "task": "transformer", "model": f"{data}/{work.lora}.pt2", "datadir": data,
        "model_dir": ".", "device": "cpu", "mode": "train", "optimizer": "adamw", "batch_size": 1,
        "lr": ",".join(str(RATE * 2**member) for member in range(work.members)), "fusion": work.fusion,
        "sequence_length": work.tokens, "recompute": "auto" * work.recomputes, "save_frozen": False,
        "train_steps": STEPS, "shuffle": False, "log_steps": 1,
    }  # fmt: skip
    return ["mpirun", "-np", str(RANKS), "trainer", *(f"--{name}={value}" for name, value in flags.items())]


def measure(command: list[str]) -> tuple[float, float]:
    """The peak memory, and the seconds of a step after the first."""
    with tempfile.TemporaryDirectory() as folder:
        peak, _ = peak_megabytes(command, cwd=folder, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
        times = [json.loads(row)["time"] for row in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return peak, (times[-1] - times[0]) / (STEPS - 1)


def report(repeats: int) -> None:
    print("\nGPT-2 with AdamW")
    with tempfile.TemporaryDirectory() as data:
        subprocess.run([sys.executable, *THIS, "prepare", data], check=True, timeout=1800)
        for name, work in WORKS.items():
            commands = {"trainer": trainer_command(work, data)}
            if work.has_peer:
                commands["DDP"] = [*torchrun(RANKS), *THIS, name, data]
            rounds = [{side: measure(command) for side, command in commands.items()} for _ in range(repeats)]
            for side in commands:
                peak, seconds = map(
                    statistics.median, zip(*(results[side] for results in rounds), strict=True)
                )
                title = f"{work.title}, {work.tokens} tokens: {side}"
                print(f"  {title:<48}{peak:8.0f} MB{seconds:7.2f} s a step", flush=True)


if __name__ == "__main__":
    part, given = sys.argv[1], Path(sys.argv[2])
    prepare(given) if part == "prepare" else with_ddp(WORKS[part], given)
