"""Two builds train to the same bits. `./run same-bits` builds an earlier commit and runs this file."""

import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import lockstep
from harness import SMALL, Run, execute, flags_of, mpirun, write_images
from task_cases import CASES, Case

OLD, NEW = os.environ["LOCKSTEP_OLD_TRAINER"], "trainer"
PRESETS = ["demo", "mnist", "cifar10", "imagenet", "mobilenet", "transformer", "bert", "dcgan",
           "pointnet_cls", "pointnet_seg", "tagger", "video", "multitask"]  # fmt: skip
CONVOLUTIONS = dict(model="mnist", image_size=28, lr=0.01, crop_padding=2, flip=True)
ADAM = dict(optimizer="adam", momentum=None, lr=1e-3)
ARRAY = CONVOLUTIONS | dict(lr=[0.01, 0.003], clip_norm=[0, 0.5], init_seed=[1, 2])
SHARDED = ADAM | dict(shard_update="on", bucket_mb=0.01, clip_norm=0.5, weight_decay=0.01, no_decay="*.bias")
# The rank count, and what differs from the small MLP.
FEATURES = {
    "accumulation": (3, dict(accumulation_steps=2, dropout=0.2, nesterov=True, lr_scheduler_type="cosine")),
    "sharding": (3, SHARDED | dict(amsgrad=True, lr_scheduler_type="polynomial", power=2, warmup_steps=3)),
    "adamw": (2, ADAM | dict(optimizer="adamw", weight_decay=0.1, lr_scheduler_type="step", step_size=1)),
    "adadelta": (1, dict(optimizer="adadelta", momentum=None, lr=1, dtype="float64")),
    "plain_sgd": (1, dict(momentum=0, lr_scheduler_type="staircase", lr_scheduler_divide_every_n_epochs=1)),
    "frozen_and_averaged": (2, CONVOLUTIONS | dict(freeze="conv1.*", ema_decay=0.9, ema_warmup=False)),
    "sync_batchnorm": (3, CONVOLUTIONS | dict(sync_batchnorm=True, own_kernels=False, channels_last=False)),
    "fused_array": (2, ARRAY | dict(fusion="on", unfused="fc2")),
    "unfused_array": (2, ARRAY | dict(fusion="off")),
    "bfloat16": (2, CONVOLUTIONS | dict(mixed_precision_dtype="bfloat16")),
    "float16": (2, dict(mixed_precision_dtype="float16", clip_norm=1)),
    "held_out": (2, dict(validation_fraction=0.3, validation_steps=1, device_data=True, flip=True)),
    "rate_per_sample": (3, dict(global_batch_size=None, batch_size=5, lr="", lr_per_sample=1e-3)),
}


def train(program, folder, ranks, options):
    command = [program, *flags_of(options | dict(model_dir=folder, device="cpu", log_steps=1))]
    execute(command if ranks == 1 else mpirun(ranks, command)).expect(0)
    return folder


def bits(folder):
    """Every stored tensor, and every logged number but the times."""
    found = {}
    for path in folder.rglob("*.safetensors"):
        for name, tensor in load_file(path).items():
            found[str(path.relative_to(folder)), name] = tensor.numpy().tobytes()
    for path in folder.rglob("metrics.jsonl"):
        run = Run(path.parent)
        for number, line in enumerate(run.lines("train") + run.lines("eval")):
            found[str(path.relative_to(folder)), number] = line | {"time": 0, "rate": 0}
    assert any("optimizer" in file for file, _ in found)
    return found


def differences(folder, other):
    one, another = bits(folder), bits(other)
    return [key for key in one.keys() | another.keys() if one.get(key) != another.get(key)]


def compare(folder, ranks, options):
    old, new = train(OLD, folder / "old", ranks, options), train(NEW, folder / "new", ranks, options)
    assert differences(old, new) == []


def small(folder, **changes):
    options = SMALL | dict(dtype="float32", train_steps=10, datadir=folder / "data") | changes
    write_images(folder / "data", (options["image_size"],) * 2)
    return options


@pytest.mark.parametrize("preset", PRESETS)
def test_preset(preset, tmp_path):
    sizes = dict(generated_samples=4, generated_eval_samples=2, batch_size=2, train_steps=2)
    compare(tmp_path, 1, dict(experiment=preset, fake_data=True, **sizes))


@pytest.mark.parametrize("name", CASES)
def test_task_as_an_array(name, tmp_path):
    options = Case(name, tmp_path).run(dtype="float32", init_seed=[1, 2], sync_batchnorm=True).options
    compare(tmp_path, 2, options | dict(fusion="on" if name in ("dcgan", "bert") else "off"))


@pytest.mark.parametrize("name", FEATURES)
def test_feature(name, tmp_path):
    ranks, changes = FEATURES[name]
    compare(tmp_path, ranks, small(tmp_path, **changes))


def test_import(tmp_path):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(64, 10)
    lockstep.export(nn.Sequential(*layers), (torch.zeros(2, 1, 6, 6),), tmp_path / "model.pt2")
    compare(tmp_path, 2, small(tmp_path, model=tmp_path / "model.pt2"))


def test_search(tmp_path):
    (tmp_path / "space.yaml").write_text("lr: {low: 1e-3, high: 0.1, log: true}")
    search = dict(mode="tune", search_space=tmp_path / "space.yaml", epochs=3, train_steps=None, lr=None)
    compare(tmp_path, 2, small(tmp_path, **search, lr_scheduler_type="cosine"))


@pytest.mark.parametrize("changes", [SHARDED | dict(dropout=0.2, ema_decay=0.5, ema_warmup=False), ARRAY])
def test_resume_of_the_old_builds_checkpoint(changes, tmp_path):
    options = small(tmp_path, **changes)
    for name in ("old", "new"):
        train(OLD, tmp_path / name, 2, options | dict(train_steps=4))
    compare(tmp_path, 3, options)


def test_a_change_in_the_last_bit_of_the_rate_shows(tmp_path):
    options = small(tmp_path, dtype="float64", lr=0.5)
    old = train(OLD, tmp_path / "old", 1, options)
    new = train(NEW, tmp_path / "new", 1, options | dict(lr=0.5 + 2**-53))
    assert any(file.endswith("model.safetensors") for file, _ in differences(old, new))
