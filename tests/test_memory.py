"""What a rank's memory goes to: the log, running out, --batch_size auto, and saving without a copy."""

import math
import re

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import lockstep
from harness import Run, assert_close, assert_identical, execute, write_images
from on_disk import put_arrays
from task_cases import Case

MIB = {"KiB": 2**-10, "MiB": 1, "GiB": 2**10}
# 1.05 million weights of 8 bytes, or 8 MiB.
WIDE = dict(hidden_sizes=[1000, 1000], train_steps=3)
# A sample's activations take 128 KiB at least.
DEEP = dict(hidden_sizes=[128] * 128, global_batch_size=96, train_steps=2, lr=0.001, momentum=None)


def memory_of(result):
    (line,) = [line for line in result.expect(0).out.splitlines() if "of memory: " in line]
    sizes = re.findall(r"(weights|and|gradients|optimizer|activations) ([\d.]+) (\w+)", line)
    return {name.replace("and", "frozen"): float(number) * MIB[unit] for name, number, unit in sizes}


def settings_of(run):
    return yaml.safe_load((run.folder / "params.yaml").read_text())["trainer"]


def test_the_log_gives_each_part(new_run):
    sizes = {name: tensor.nbytes / 2**20 for name, tensor in new_run(**WIDE).train().weights().items()}
    frozen = sizes["fc1.weight"] + sizes["fc1.bias"]
    trained = 2 * (sum(sizes.values()) - frozen)
    parts = memory_of(
        new_run(**WIDE, optimizer="adam", momentum=None, freeze="fc1", lr=[0.1, 0.2]).attempt(2)
    )
    assert parts.pop("activations") > 0
    assert parts == pytest.approx(
        dict(weights=trained, frozen=frozen, gradients=trained, optimizer=2 * trained / 2), rel=0.01
    )


def test_the_activations_follow_the_micro_batch_and_recomputation(imports):
    def activations(**flags):
        run = imports.run("gpt2", epochs=None, train_steps=1, mode="train", global_batch_size=64, **flags)
        return memory_of(run.attempt())["activations"]

    whole = activations()
    assert activations(batch_size=32) == pytest.approx(whole / 2, rel=0.15)
    assert activations(recompute="auto") < 0.7 * whole


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            WIDE | dict(memory_limit_mb=12, momentum=None),
            ["the weights and their gradients take most", "--freeze"],
        ),
        (
            WIDE | dict(memory_limit_mb=20, optimizer="adam", momentum=None),
            ["optimizer takes most", "--shard_update"],
        ),
        (WIDE | dict(memory_limit_mb=4, freeze="fc2"), ["the frozen weights take most", "bfloat16"]),
        (
            dict(hidden_sizes=[16] * 300, global_batch_size=96, memory_limit_mb=5),
            ["the activations take most", "--batch_size", "--recompute"],
        ),
    ],
)
def test_running_out_names_the_largest_part_and_its_remedy(flags, words, new_run):
    new_run(**flags).attempt().expect(1, "out of memory", *words)


def test_the_systems_refusal_is_explained_too(new_run):
    run = new_run(
        hidden_sizes=[4] * 2 + [2**20], global_batch_size=1000, dtype="float32", datadir=None, fake_data=True
    )
    limited = [
        "sh",
        "-c",
        'ulimit -v 6000000; exec "$@"',
        "sh",
        *run.command(memory_limit_mb=1e6, num_threads=1),
    ]
    execute(limited).expect(1, "out of memory", "the activations take most")


def test_auto_takes_the_largest_micro_batch_that_fits_and_keeps_the_global_batch(new_run):
    expected = new_run(**DEEP).train()
    assert settings_of(new_run(**DEEP, batch_size="auto").train())["batch_size"] == 96

    tight = dict(memory_limit_mb=60)
    new_run(**DEEP, **tight).attempt().expect(1, "out of memory")
    run = new_run(**DEEP, **tight, batch_size="auto").train()
    chosen = settings_of(run)
    assert (chosen["global_batch_size"], chosen["batch_size"] * chosen["accumulation_steps"]) == (96, 96)
    assert 1 < chosen["accumulation_steps"] <= 3
    assert_close(run.weights(), expected.weights())
    run.attempt(mode="eval").expect(0, "--batch_size auto takes")

    run.train(train_steps=4, memory_limit_mb=None)
    assert_identical(run, new_run(**DEEP, batch_size=chosen["batch_size"]).train(train_steps=4))


def test_auto_leaves_the_presets_global_batch_and_a_later_number_undoes_it(new_run):
    usual, auto = (new_run(global_batch_size=None, batch_size=size).train(2) for size in (None, "auto"))
    assert settings_of(auto)["global_batch_size"] == settings_of(usual)["global_batch_size"]
    for earlier in ("batch_size=auto", "auto_batch_size=true"):
        printed = execute(["trainer", "--print_config", "--params_override", earlier, "--batch_size=3"])
        printed.expect(0, " batch_size: 3", "auto_batch_size: false")


@pytest.mark.parametrize("synced", [False, True])
def test_a_trial_that_runs_out_on_one_rank_leaves_no_trace(synced, new_run, tmp_path):
    layers = [nn.Conv2d(1, 256, 1), nn.BatchNorm2d(256), nn.GELU(), nn.MaxPool2d(6), nn.Flatten()]
    lockstep.export(
        nn.Sequential(*layers, nn.Linear(256, 10)), torch.randn(2, 1, 6, 6), tmp_path / "model.pt2"
    )
    flags = dict(model=tmp_path / "model.pt2", global_batch_size=96, train_steps=1, mode="train")
    flags |= dict(sync_batchnorm=synced)
    used = memory_of(new_run(**flags).attempt(2))
    tight = used["weights"] + used["gradients"] + used["optimizer"] + 0.5 * used["activations"]
    run = new_run(**flags, batch_size="auto")
    ranks = [["-np", "1", *run.command(memory_limit_mb=limit)] for limit in (1e4, tight)]
    execute(["mpirun", "--oversubscribe", *ranks[0], ":", *ranks[1]]).expect(0)
    rows = settings_of(run)["batch_size"]
    assert rows < 48
    assert_identical(run, new_run(**flags, batch_size=rows).train(2))


def test_the_trials_of_auto_leave_no_trace(new_run, tmp_path):
    flags = dict(model="normalised_mlp", ema_decay=0.5, mixup=0.4)
    assert_identical(new_run(**flags, batch_size="auto").train(2), new_run(**flags).train(2))
    for name in ("dcgan", "bert"):
        (tmp_path / name).mkdir()
        case = Case(name, tmp_path / name)
        assert_identical(case.run(train_steps=2, batch_size="auto").train(), case.run(train_steps=2).train())


@pytest.mark.parametrize(
    "flags",
    [
        dict(optimizer="adam", momentum=None, ema_decay=0.5, lr=[0.01, 0.02], freeze="fc1"),
        dict(
            optimizer="muon",
            momentum=None,
            hidden_sizes=[8, 8],
            dtype="float32",
            mixed_precision_dtype="float16",
        ),
    ],
)
def test_a_checkpoint_that_is_streamed_has_the_bytes_of_one_that_is_buffered(flags, new_run):
    common = flags | dict(shard_update="on", checkpoint_interval=3, train_steps=6)
    buffered = new_run(**common).train(3)
    streamed = new_run(**common, checkpoint_buffer_mb=0).train(3, train_steps=3).train(3)
    files = [path.relative_to(buffered.folder) for path in buffered.folder.glob("[ce]*/*[6t]/*.safetensors")]
    files = [file for file in files if "best" not in file.parts]
    assert len(files) >= 3
    for file in files:
        assert (streamed.folder / file).read_bytes() == (buffered.folder / file).read_bytes()


def test_more_files_than_are_open_at_once(new_run):
    flags = dict(lr=[0.05] * 150, hidden_sizes=4, shard_update="on", mode="train", train_steps=2)
    streamed = new_run(**flags, checkpoint_buffer_mb=0).train(2, train_steps=1).train(2)
    assert_close(streamed.weights(149), new_run(**flags | dict(lr=0.05)).train().weights())


def test_a_checkpoint_that_is_too_large_to_copy_resumes_and_shows_its_damage(tmp_path):
    write_images(tmp_path / "data")
    flags = dict(
        model="mlp", hidden_sizes=[3000, 3000], image_size=6, datadir=tmp_path / "data", device="cpu"
    )
    flags |= dict(mode="train", global_batch_size=8, train_steps=3, checkpoint_interval=1, momentum=0.9)
    run = Run(tmp_path / "run", **flags).train(2, train_steps=2)
    with (run.checkpoints()[-1] / "optimizer.safetensors").open("r+b") as file:
        file.seek(-8, 2)
        file.write(b"damaged!")
    run.attempt(2).expect(0, "fails its checksum", "resuming from step 1")
    assert_identical(run, Run(tmp_path / "whole", **flags).train(2))


class Lookup(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(rows, 1024))
        self.table.weight[-2:] = torch.randn(2, 1024)
        self.head = nn.Linear(1024, 2)

    def forward(self, ids):
        return self.head(self.table(ids)[:, 0])


@pytest.mark.large
def test_a_tensor_of_over_4_gib(tmp_path):
    rows = 2**20 + 2
    model = Lookup(rows)
    lockstep.export(model, torch.tensor([[rows - 1], [rows - 2]]), tmp_path / "model.pt2")
    put_arrays(tmp_path / "data", x=rows - 1 - np.arange(16)[:, None] % 2, y=np.arange(16) % 2)
    flags = dict(experiment="plain", model=tmp_path / "model.pt2", datadir=tmp_path / "data", device="cpu")
    run = Run(tmp_path / "run", **flags, global_batch_size=8, lr=0.01, max_to_keep=1, mode="train")
    run.attempt(2, timeout=400, train_steps=2).expect(0, "4.00 GiB frozen")
    run.attempt(2, timeout=400, train_steps=4).expect(0, "resuming")
    assert torch.equal(run.weights()["table.weight"][-3:], model.table.weight[-3:])
    run.attempt(timeout=400, mode="eval").expect(0)
    assert run.column("accuracy", "eval") == [100]


class SpelledOut(nn.Module):
    def __init__(self, cubic):
        super().__init__()
        self.cubic = cubic

    def forward(self, x):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + self.cubic * torch.pow(x, 3.0))))


def test_gelus_formula_becomes_one_operator_and_another_formula_stays(new_run, tmp_path):
    layers = [nn.Linear(36, 8), SpelledOut(0.044715), nn.Linear(8, 10), SpelledOut(0.04)]
    lockstep.export(nn.Sequential(nn.Flatten(), *layers), torch.randn(2, 1, 6, 6), tmp_path / "model.pt2")
    output = new_run(model=tmp_path / "model.pt2", print_graphs=True, train_steps=1).attempt().expect(0).out
    graph = output.partition("training graph after patterns:")[2].partition("\nreturn ")[0]
    assert (graph.count("aten::gelu"), graph.count("aten::tanh")) == (1, 1)
    joined, plain = (new_run(model=tmp_path / "model.pt2", own_kernels=on).train() for on in (True, False))
    assert_close(joined.weights(), plain.weights())
