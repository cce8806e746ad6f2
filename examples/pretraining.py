"""Pretrains a tiny Llama on a mixture of two streams of text, to a budget of tokens.

The script writes its own text: sums in Parquet files, and runs of letters in JSON Lines files.
"""

import random
import string
from pathlib import Path
from typing import Any

import datasets
from transformers import LlamaConfig, LlamaForCausalLM, set_seed

import lockstep

LENGTH, SHARDS = 32, 2


def write_text() -> None:
    chance = random.Random(0)
    for shard in range(SHARDS):
        pairs = [(chance.randrange(10), chance.randrange(10)) for _ in range(20_000)]
        sums = [f"{a}+{b}={a + b}" for a, b in pairs]
        letters = [string.ascii_lowercase[a : a + b + 5] for a, b in pairs]
        datasets.Dataset.from_dict({"text": sums}).to_parquet(f"sums-{shard}.parquet")
        datasets.Dataset.from_dict({"text": letters}).to_json(f"letters-{shard}.json")


def pack(rows: dict[str, Any]) -> dict[str, Any]:
    """Joins the texts, whose tokens are their bytes, and cuts them into samples of one length."""
    tokens = list("\n".join(rows["text"]).encode())
    samples = [tokens[first : first + LENGTH] for first in range(0, len(tokens) - LENGTH + 1, LENGTH)]
    return {"input_ids": samples, "labels": samples}


def stream(kind: str, files: str) -> Any:
    text = datasets.load_dataset(kind, data_files=files, split="train", streaming=True)
    return text.map(pack, batched=True, remove_columns="text")


if not Path("sums-0.parquet").exists():  # A resume needs the same files.
    write_text()
data = lockstep.mix(
    [stream("parquet", "sums-*.parquet"), stream("json", "letters-*.json")], weights=[0.3, 0.7]
)

set_seed(0)
sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=4, num_hidden_layers=2)
run = lockstep.fit(
    LlamaForCausalLM(LlamaConfig(vocab_size=128, **sizes)),
    data,
    train_tokens=100_000,
    shuffle_buffer=256,
    batch_size=16,
    optimizer="adamw",
    lr=5e-3,
    lr_scheduler_type="cosine",
    warmup_steps=20,
    model_dir="runs/pretraining",
)
print("loss after", int(run.history[-1]["tokens"]), "tokens", run.history[-1]["loss"])
