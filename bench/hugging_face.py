"""Fine-tuning with lockstep.fit, beside Hugging Face's Trainer under torchrun.

Both get the same pretrained model, text, order, collator, optimizer and cores. Each side is a process of its
own: `python -m bench.hugging_face SIDE WORKLOAD FOLDER`.
"""

import contextlib
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from bench.throughput import TUNED_ALLOCATOR

RANKS, RATE, WARMUP, HELD_OUT = 2, 5e-5, 2, 64
GENRES = ("answers", "email", "newsgroup", "reviews", "weblog")


@dataclass(frozen=True)
class Work:
    summary: str
    model: str
    batch: int  # for each rank
    steps: int


WORKS = {
    "genres": Work("DistilBERT: the genre of a web sentence", "distilbert/distilbert-base-uncased", 16, 18),
    "replies": Work("DistilGPT-2: a Wikipedia sentence after a masked one", "distilbert/distilgpt2", 8, 10),
}


def genres(tokenizer: Any, data: Path) -> list[dict[str, Any]]:
    text = next(data.glob("ud-english-ewt/*dev.conllu")).read_text("utf-8")
    found = re.findall(r"^# sent_id = ([a-z]+)-.*\n(?:#.*\n)*?# text = (.*)", text, re.MULTILINE)
    return [{**tokenizer(sentence), "labels": GENRES.index(genre)} for genre, sentence in found]


def replies(tokenizer: Any, data: Path) -> list[dict[str, Any]]:
    samples = []
    for paragraph in next(data.glob("wikitext-2/*valid*")).read_text("utf-8").splitlines():
        if len(sentences := paragraph.split(" . ")) > 2:
            prompt, reply = (tokenizer(f" {sentence.strip()} .")["input_ids"] for sentence in sentences[:2])
            samples.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    return samples


def problem(name: str) -> tuple[Any, list[Any], list[Any], Any]:
    """The model, the training and evaluation samples, and the collator."""
    import transformers as tf

    work, data = WORKS[name], Path(os.environ["LOCKSTEP_TEST_DATA"])
    tf.set_seed(0)
    tokenizer = tf.AutoTokenizer.from_pretrained(work.model)
    if name == "genres":
        model = tf.AutoModelForSequenceClassification.from_pretrained(work.model, num_labels=len(GENRES))
        samples, collator = genres(tokenizer, data), tf.DataCollatorWithPadding(tokenizer)
    else:
        tokenizer.pad_token = tokenizer.eos_token
        model = tf.AutoModelForCausalLM.from_pretrained(work.model)
        samples, collator = replies(tokenizer, data), tf.DataCollatorForSeq2Seq(tokenizer)
    random.Random(0).shuffle(samples)
    return model, samples[: work.steps * work.batch * RANKS], samples[-HELD_OUT:], collator


def tell(line: dict[str, Any]) -> None:
    print("\n" + json.dumps(line), file=sys.stderr, flush=True)


def evaluate(model: Any, samples: list[Any], collator: Any) -> None:
    """Alike for both sides, as the mean over the samples of each one's loss."""
    import torch

    with torch.no_grad():
        tell(
            {
                "event": "eval",
                "loss": statistics.mean(model.eval()(**collator([one])).loss.item() for one in samples),
            }
        )


def with_fit(name: str, folder: Path) -> None:
    import lockstep

    model, train, held_out, collator = problem(name)
    settings: dict[str, Any] = dict(
        optimizer="adamw", lr=RATE, weight_decay=0, clip_norm=1, epochs=1, shuffle=False
    )
    settings |= dict(nproc=RANKS, model_dir=folder, batch_size=WORKS[name].batch, log_steps=1)
    lockstep.fit(model, train, collate_fn=collator, on_event=tell, **settings)
    evaluate(model, held_out, collator)


def with_trainer(name: str, folder: Path) -> None:
    import transformers as tf

    class Timer(tf.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *_control: Any, **_others: Any) -> None:
            if state.is_world_process_zero:
                tell({"event": "train", "step": state.global_step, "time": time.time()})

    model, train, held_out, collator = problem(name)
    arguments = tf.TrainingArguments(
        str(folder),
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        optim="adamw_torch_fused",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=WORKS[name].batch,
        save_strategy="epoch",
        disable_tqdm=True,
    )
    trainer = tf.Trainer(model, arguments, collator, train, callbacks=[Timer()])
    trainer.train()
    if trainer.is_world_process_zero():
        evaluate(model, held_out, collator)
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit


def megabytes_of(root: psutil.Process) -> float:
    """Of it and all that it has started, with shared pages counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_full_info().pss
    return total / 1e6


def peak_megabytes(
    command: list[str], in_use: Callable[[psutil.Process], float] = megabytes_of, **options: Any
) -> tuple[float, str]:
    """Runs it to the end, and also gives its output."""
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
        peak = 0.0
        while process.poll() is None:
            peak = max(peak, in_use(process))
            time.sleep(0.5)
        log.seek(0)
        output = log.read()
    if process.returncode != 0:
        raise SystemExit(output)
    return peak, output


def measure(side: str, name: str) -> tuple[float, float, float]:
    """Samples a second, the evaluation's loss, and the peak memory."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            *torchrun * (side != "fit"),
            "-m",
            "bench.hugging_face",
            side,
            name,
            folder,
        ]
        peak, output = peak_megabytes(command, env=os.environ | TUNED_ALLOCATOR if side == "tuned" else None)
    lines = [json.loads(row) for row in output.splitlines() if row.startswith('{"event"')]
    times = {line["step"]: line["time"] for line in lines if line["event"] == "train"}
    work = WORKS[name]
    rate = (work.steps - WARMUP) * work.batch * RANKS / (times[work.steps] - times[WARMUP])
    return rate, lines[-1]["loss"], peak


def report(repeats: int) -> None:
    titles = {"fit": "fit", "plain": "Trainer", "tuned": "Trainer, tuned malloc"}
    for name, work in WORKS.items():
        rounds = [{side: measure(side, name) for side in titles} for _ in range(repeats)]
        print(f"\n{work.summary}")
        for side, title in titles.items():
            rate, loss, peak = map(
                statistics.median, zip(*(results[side] for results in rounds), strict=True)
            )
            print(
                f"  {title:<24}{rate:7.2f} samples/s   evaluation loss {loss:.4f}   {peak:.0f} MB", flush=True
            )


if __name__ == "__main__":
    (with_fit if sys.argv[1] == "fit" else with_trainer)(sys.argv[2], Path(sys.argv[3]))
