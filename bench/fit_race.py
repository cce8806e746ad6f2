"""lockstep.fit beside Hugging Face's Trainer, eager and compiled, on a Qwen2.5 in bfloat16.

All sides load one checkpoint, which is made from the configuration, and get the same batches. Each is a
process of its own: `python -m bench.fit_race SIDE WORK DEVICE RANKS ROUNDS FOLDER`.
"""

import itertools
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
import psutil

from bench.hugging_face import megabytes_of, peak_megabytes, tell
from bench.race import COMPARED_STEPS, MOST_LOSS_GAP, loss_gap
from bench.throughput import verdict

TARGET = 1.5
SIDES = {"fit": "fit", "eager": "Trainer", "compiled": "Trainer, compiled"}
WORKS = {"full": "all weights, on texts of one length", "lora": "LoRA, on texts of uneven length"}
QWEN = dict(
    vocab_size=151936, hidden_size=896, intermediate_size=4864, num_hidden_layers=24, num_attention_heads=14,
    num_key_value_heads=2, rms_norm_eps=1e-6, rope_theta=1e6, tie_word_embeddings=True,
)  # fmt: skip
TINY = dict(
    vocab_size=2048, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4,
    initializer_range=0.04,  # An adapter can learn little through a frozen head of smaller weights.
)  # fmt: skip


@dataclass(frozen=True)
class Size:
    title: str
    config: dict[str, Any]
    tokens: int  # of the longest text
    batch: int  # for each rank
    steps: int  # of a round
    rates: dict[str, float]  # by work; the loss must fall by much more than the gap that is allowed


# A CPU only rehearses the race.
SIZES = {
    "cuda": Size("Qwen2.5-0.5B", QWEN, 1024, 8, 10, {"full": 1e-4, "lora": 1e-3}),
    "cpu": Size("a tiny Qwen2.5", QWEN | TINY, 48, 4, 2, {"full": 1e-3, "lora": 1e-2}),
}


@dataclass(frozen=True)
class Race:
    work: str
    device: str
    ranks: int
    rounds: int
    folder: Path  # has the checkpoint

    @property
    def size(self) -> Size:
        return SIZES[self.device]

    @property
    def round_ends(self) -> range:
        """The steps whose losses are compared also warm up."""
        return range(COMPARED_STEPS, COMPARED_STEPS + self.rounds * self.size.steps + 1, self.size.steps)

    def samples(self) -> list[dict[str, list[int]]]:
        """Ids follow Zipf's law, so that there is something to learn. Uneven lengths are log-normal."""
        random, longest = np.random.default_rng(0), self.size.tokens
        count = self.round_ends[-1] * self.size.batch * self.ranks
        uneven = random.lognormal(np.log(0.3 * longest), 0.6, count).clip(4, longest).astype(int)
        lengths = uneven if self.work == "lora" else [longest] * count
        texts = [(random.zipf(1.2, length) % self.size.config["vocab_size"]).tolist() for length in lengths]
        return [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in texts]

    def model(self) -> Any:
        import peft
        import transformers as tf

        model = tf.AutoModelForCausalLM.from_pretrained(self.folder / "base")
        tf.set_seed(0)
        adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, adapters) if self.work == "lora" else model


@dataclass(frozen=True)
class Outcome:
    tokens_per_second: float  # without the padding
    peak_megabytes: float
    seconds_to_first_step: float
    losses: list[float]


def collator() -> Any:
    import transformers as tf

    return tf.DataCollatorForSeq2Seq(tf.BertTokenizer({"[PAD]": 0, "[UNK]": 1}))


def with_fit(race: Race) -> None:
    import lockstep

    settings: dict[str, Any] = dict(
        optimizer="adamw", lr=race.size.rates[race.work], weight_decay=0, clip_norm=1, epochs=1,
        shuffle=False, batch_size=race.size.batch, mixed_precision_dtype="bfloat16", device=race.device,
        log_steps=1,
    )  # fmt: skip
    lockstep.fit(
        race.model(), race.samples(), collate_fn=collator(), nproc=race.ranks, on_event=tell,
        model_dir=race.folder / race.work, **settings,
    )  # fmt: skip


def with_trainer(race: Race, compiles: bool) -> None:
    import torch
    import transformers as tf

    class Reporter(tf.TrainerCallback):
        """Makes the host wait for the GPU only while the losses are compared, and at the end of a round."""

        def on_step_end(self, _: Any, state: Any, control: Any, **_others: Any) -> None:
            control.should_log = state.global_step <= COMPARED_STEPS or state.global_step in race.round_ends

        def on_log(self, _: Any, state: Any, _control: Any, logs: Any, **_others: Any) -> None:
            if state.is_world_process_zero and "loss" in logs:
                tell({"event": "train", "step": state.global_step, "time": time.time(), "loss": logs["loss"]})

    arguments = tf.TrainingArguments(
        str(race.folder / "trainer"),
        use_cpu=race.device == "cpu",
        ddp_backend=None if race.ranks == 1 else "gloo" if race.device == "cpu" else "nccl",
        ddp_find_unused_parameters=False,
        bf16=True,
        torch_compile=compiles,
        optim="adamw_torch_fused",
        learning_rate=race.size.rates[race.work],
        lr_scheduler_type="constant",
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=race.size.batch,
        dataloader_num_workers=2 if race.device == "cuda" else 0,
        logging_nan_inf_filter=False,  # which would wait for the GPU in every step
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tf.Trainer(race.model(), arguments, collator(), race.samples(), callbacks=[Reporter()]).train()
    if torch.distributed.is_initialized():
        os._exit(0)  # Gloo's threads sometimes abort an orderly exit


def gpu_megabytes() -> float:
    """Of all processes on all GPUs, since a container can't tell whose memory is whose."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(float, subprocess.check_output(query, text=True).split())) * 2**20 / 1e6


def measure(race: Race, side: str) -> Outcome:
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={race.ranks}", "--master-addr=127.0.0.1"]
    launcher = torchrun if side != "fit" and race.ranks > 1 else []
    command = [sys.executable, *launcher, "-m", "bench.fit_race", side, *map(str, vars(race).values())]
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(race.folder / "inductor")}
    if race.ranks == 1:  # or the Trainer would spread its batch over all GPUs
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    idle = gpu_megabytes() if race.device == "cuda" else 0

    def in_use(process: psutil.Process) -> float:
        return gpu_megabytes() - idle if race.device == "cuda" else megabytes_of(process)

    began = time.time()
    peak, output = peak_megabytes(command, in_use, env=variables)
    lines = [json.loads(row) for row in output.splitlines() if row.startswith('{"event": "train"')]
    times = {line["step"]: line["time"] for line in lines}
    lengths = np.array([len(sample["input_ids"]) for sample in race.samples()])
    tokens = lengths.reshape(race.round_ends[-1], -1).sum(1)
    rates = [tokens[a:b].sum() / (times[b] - times[a]) for a, b in itertools.pairwise(race.round_ends)]
    return Outcome(statistics.median(rates), peak, times[1] - began, [line["loss"] for line in lines])


def run(race: Race) -> bool:
    """Each side's line comes as soon as it is known, in case the time runs out."""
    print(f"\n{race.size.title} in bfloat16: {WORKS[race.work]}")
    print(f"  {'':<20}{'tokens/s':>10}{'peak memory':>14}{'first step':>12}{'loss':>17}{'loss gap':>10}")
    outcomes: dict[str, Outcome] = {}
    gaps = []
    for side, title in SIDES.items():
        own = outcomes[side] = measure(race, side)
        gaps.append(loss_gap(outcomes["fit"].losses, own.losses))
        print(
            f"  {title:<20}{own.tokens_per_second:>10.0f}{own.peak_megabytes:>11.0f} MB"
            f"{own.seconds_to_first_step:>10.0f} s{own.losses[0]:>8.3f} to"
            f"{own.losses[COMPARED_STEPS - 1]:>6.3f}{gaps[-1]:>10.2%}",
            flush=True,
        )
    fastest = max(outcomes[side].tokens_per_second for side in ("eager", "compiled"))
    ratio = verdict(outcomes["fit"].tokens_per_second / fastest, TARGET if race.device == "cuda" else None)
    agree = all(gap <= MOST_LOSS_GAP for gap in gaps)
    print(f"  fit beside the faster Trainer: {ratio}")
    print(f"  the losses {'agree' if agree else 'DISAGREE'}, within {MOST_LOSS_GAP:.0%}", flush=True)
    return agree


def report(device: str, ranks: int, rounds: int) -> bool:
    """Returns whether all losses agree."""
    with tempfile.TemporaryDirectory() as folder:
        races = [Race(work, device, ranks, rounds, Path(folder)) for work in WORKS]
        subprocess.run(
            [sys.executable, "-m", "bench.fit_race", "base", *map(str, vars(races[0]).values())], check=True
        )
        agreements = [run(race) for race in races]
    return all(agreements)


def save_base(race: Race) -> None:
    import torch
    import transformers as tf

    tf.set_seed(0)
    with torch.device(race.device):
        model = tf.Qwen2ForCausalLM(tf.Qwen2Config(**race.size.config))
    model.bfloat16().save_pretrained(race.folder / "base")


def main(side: str, work: str, device: str, ranks: str, rounds: str, folder: str) -> None:
    race = Race(work, device, int(ranks), int(rounds), Path(folder))
    if side == "base":
        save_base(race)
    elif side == "fit":
        with_fit(race)
    else:
        with_trainer(race, compiles=side == "compiled")


if __name__ == "__main__":
    main(*sys.argv[1:])
