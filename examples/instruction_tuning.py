"""Fine-tunes DistilGPT-2 on a JSON Lines file of prompts and replies. Only the replies count in the loss.

Usage: python instruction_tuning.py FILE
"""

import sys

import datasets
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import lockstep

name = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token


def encode(row: dict[str, str]) -> dict[str, list[int]]:
    prompt = tokenizer(row["prompt"] + "\n")["input_ids"]
    reply = tokenizer(row["reply"] + tokenizer.eos_token)["input_ids"]
    limit = tokenizer.model_max_length
    return {"input_ids": (prompt + reply)[:limit], "labels": ([-100] * len(prompt) + reply)[:limit]}


splits = datasets.Dataset.from_json(sys.argv[1]).map(encode).train_test_split(0.2, seed=0)
model = AutoModelForCausalLM.from_pretrained(name)

run = lockstep.fit(
    model,
    splits["train"],
    splits["test"],
    collate_fn=DataCollatorForSeq2Seq(tokenizer),
    nproc=2,
    optimizer="adamw",
    lr=1e-4,
    clip_norm=1,
    global_batch_size=8,
    epochs=1,
)
model.save_pretrained("tuned")
tokenizer.save_pretrained("tuned")
print("perplexity", run.metrics["perplexity"])
