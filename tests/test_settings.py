"""Every setting of the schema changes the run or is refused, with every task and kind of data."""

import hashlib
import io
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import lockstep
from harness import Run, execute, flags_of, write_images
from on_disk import noise_png, put, put_arrays, put_images, put_list, put_shard, shard_members
from task_cases import CASES, COMMON

# These promise to leave a sound run as it is. Each has a test of its own for what it does.
KEEP_THE_RESULT = {
    "speed and memory": "batch_size accumulation_steps cache cache_dir tf32 cudnn_autotune cuda_graphs "
    "device_data steps_in_flight channels_last fusion unfused hfta own_kernels num_threads num_workers "
    "prefetch_batches rebind all_reduce_alg shard_update bucket_mb deterministic recompute "
    "auto_batch_size eval_batch_size memory_limit_mb checkpoint_buffer_mb save_frozen",
    "where it runs": "model_dir device distribution_strategy network_interface base_port",
    "several ranks": "sync_batchnorm checksum_interval virtual_ranks",
    "faults": "collective_timeout io_timeout recovery_max_trials skip_bad_files allow_change",
    "which subfolder, if datadir holds several published sets": "dataset",
    "what is printed": "metrics_debug print_graphs",
    "text that is not UTF-8": "encoding",
}

# Values to try, where the next choice, the other truth value or a larger number would say nothing.
VALUES = dict(
    experiment="mobilenet", model="resnet18", hidden_sizes=[3], dropout=0.5, num_classes=12,
    init_checkpoint="missing", freeze=["*bias*"], init_exclude=["*"], label_smoothing=0.3, datadir="missing",
    download_url="file:///missing", validation_fraction=0.3, mean=[0.1], stddev=[0.9], crop_padding=2,
    resize_size=40, crop_scale=[0.5, 0.6], crop_ratio=[0.5, 0.6], vocab_size=5, vocab_file="missing",
    mask_fraction=0.7, mask_token=3, tag_columns=[3], word_dropout=0.9, class_choice=["none"], num_frames=2,
    blocks=["1:rgb"], tasks=["digits"], task_weights=[9, 1], train_files=["missing"], eval_files=["missing"],
    path_column="missing", label_column=["missing"], image_dir="missing", skip_labels=["1", "bee", "up"],
    token_dtype="uint8", token_header=2, word_column=2, sequence_length=3, anneal_epochs=2, mode="train",
    init_seed=[7], ema_decay=0.5, iters_per_epoch=1, lr=[0.003], lr_per_sample=0.001, momentum=[0.3],
    beta1=[0.3], beta2=[0.3], rho=[0.3], eps=[0.1], weight_decay=[0.1], no_decay=["*"], clip_norm=[1e-3],
    lr_scheduler_type="cosine", warmup_steps=3, warmup_epochs=2, gamma=[0.3], step_size=[1], decay_steps=2,
    end_lr=[1e-4], power=[2], lr_scheduler_divisor=[2], log_steps=2, validation_interval=1,
    target_accuracy=100, checkpoint_interval=1, checkpoint_seconds=1e-9, max_to_keep=1, loss_upper_bound=1e-9,
    search_space="missing", validation_steps=1, best_checkpoint_eval_metric="count",
    early_stopping_min_delta=1, loss_scale="8", profile_step=1, dtype="float32",
    data_source="missing.py:load", python="missing", color_jitter=[0.5], random_erasing=0.9, mixup=[1],
    cutmix=[1], param_groups=[{"match": "*", "lr_scale": 0.5}], layer_decay=[0.5], warmup_ratio=[0.9],
    decay_ratio=[0.9], lora_alpha=[4],
)  # fmt: skip

# What gives a setting something to do.
COMPANIONS = dict(
    augment=dict(flip=True),
    drop_last=dict(global_batch_size=11),
    gamma=dict(step_size=1),
    validation_steps=dict(global_batch_size=5, drop_last=True),
    anneal_epochs=dict(task_weights=[1, 50], num_epochs=4),
    early_stopping_patience=dict(
        validation_interval=1, best_checkpoint_eval_metric="count", best_checkpoint_metric_comp="higher"
    ),
)
# What keeps a run with that setting small, and off the network.
BOUNDS = dict(
    fake_data=dict(generated_samples=12, generated_eval_samples=12),
    download=dict(dataset="cifar10", download_url="file:///missing"),
)


def schema():
    """Each setting's flag, and its choices if it has any, from the reference."""
    rows = re.findall(
        r"^\| `(\w+)`(?: \(`--(\w+)`)?[^|]*\| ([^|]*) \|",
        execute(["trainer", "--help_markdown"]).expect(0).out,
        re.M,
    )
    return {key: (flag or key, kind.split(", ")) for key, flag, kind in rows}


def other_values(key, choices, now):
    if key in VALUES and VALUES[key] != now:
        return [VALUES[key]]
    if key == "kind":
        return ["classification" if now == "regression" else "regression"]
    if isinstance(now, bool):
        return [not now]
    if len(choices) > 1:  # one of them may only say what was found anyway
        return [choice for choice in choices if choice != str(now)]
    assert isinstance(now, int | float), f"VALUES needs another value for {key}"
    return [2 * now if now > 0 else 1]


def outcome(run):
    """All that a run leaves, but for its times and its own settings."""
    files = sorted(
        str(path.relative_to(run.folder)) for path in run.folder.rglob("*") if "tfevents" not in path.name
    )
    weights = load_file(run.folder / "export/latest/model.safetensors")
    lines = [
        {key: value for key, value in line.items() if key not in ("time", "rate")}
        for line in run.lines("train") + run.lines("eval")
    ]
    criteria = [
        json.loads(path.read_text())["criterion"] for path in run.folder.glob("export/best/info.json")
    ]
    return (
        files,
        lines,
        criteria,
        hashlib.sha256(b"".join(t.numpy().tobytes() for t in weights.values())).digest(),
    )


def turned_jpeg(number, side=6):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.open(io.BytesIO(noise_png(number, side))).save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def folders(folder):
    put_images(folder, "train/{name}/{number}.png")
    put_images(folder, "val/{name}/{number}.png", 9, 12)
    put(folder / "train/ant/0.png", turned_jpeg(0))


def lists(folder):
    put_images(folder, "{number}.png")
    put(folder / "0.png", turned_jpeg(0))
    for split in ("train", "val"):
        put_list(folder / f"{split}.csv", "path,label", "{number}.png,{name}")


def shards(folder):
    for split in ("train", "val"):
        put_shard(folder / f"{split}.tar", [*shard_members(11), ("a.cls", b"2"), ("a.jpg", turned_jpeg(0))])


def arrays(*shape, kind="float32"):
    values = np.random.default_rng(0).integers(256, size=(12, *shape)).astype(kind)
    return lambda folder: put_arrays(
        folder, x=values if kind == "uint8" else values / 256, y=np.arange(12) % 3
    )


def frames(folder):
    CASES["video"][0](folder)
    put(min(folder.glob("train/*/*/*")), turned_jpeg(0, side=16))


def tokens(folder):
    folder.mkdir()
    for split in ("train", "val"):
        np.random.default_rng(0).integers(1, 300, 92).astype("u2").tofile(folder / f"{split}.bin")


def masks(folder):
    pixels = np.random.default_rng(0).integers(256, size=(12, 6, 6), dtype=np.uint8)
    put_arrays(folder, x=pixels, y=pixels // 128)
    lockstep.export(
        nn.Conv2d(1, 2, 3, padding=1),
        torch.zeros(2, 1, 6, 6),
        folder.parent / "masks.pt2",
        loss=nn.CrossEntropyLoss(),
    )


MLP = dict(model="mlp", hidden_sizes=16)
IMAGES = MLP | dict(image_size=6)
KINDS = {name: case[:2] for name, case in CASES.items() if name != "tagger_crf"} | {
    "generated": (lambda _: None, MLP | dict(datadir=None, generated_samples=12, generated_eval_samples=12)),
    "idx": (lambda folder: write_images(folder, train=12, test=12), IMAGES),
    "folders": (folders, IMAGES),
    "lists": (lists, IMAGES),
    "shards": (shards, IMAGES),
    "byte arrays": (arrays(6, 6, kind="uint8"), IMAGES),
    "real images": (arrays(1, 6, 6), MLP),
    "features": (arrays(5), MLP),
    "regression": (arrays(5), MLP | dict(task="regression")),
    "masks": (masks, dict(model="masks.pt2", task="custom")),
    "video": (frames, CASES["video"][1]),
    "tokens": (tokens, CASES["bert"][1]),
}
QUICK = "real images"


def test_each_exempt_setting_is_given_by_another_test():
    others = [path for path in Path(__file__).parent.rglob("test_*.py") if path.name != Path(__file__).name]
    given = set(re.findall(r"""(?:--|["'])(\w+)|(\w+)=""", "".join(map(Path.read_text, others))))
    names = {name for pair in given for name in pair}
    assert [name for name in " ".join(KEEP_THE_RESULT.values()).split() if name not in names] == []


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind == QUICK else pytest.mark.large) for kind in KINDS]
)
def test_a_setting_changes_the_run_or_is_refused(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write, own = KINDS[kind]
    write(tmp_path / "data")
    options = COMMON | dict(datadir="data", num_threads=1) | own | dict(train_steps=None, num_epochs=2)
    sections = yaml.safe_load(execute(["trainer", "--print_config", *flags_of(options)]).expect(0).out)
    values = {key: value for section in sections.values() for key, value in section.items()}
    settings, exempt = schema(), " ".join(KEEP_THE_RESULT.values()).split()
    assert set(settings) == set(values) >= {*exempt, *VALUES}
    numbers = itertools.count()

    def attempt(**changes):
        """None for a run that ends with an error, as those settings that are limits make it."""
        run = Run(tmp_path / f"run{next(numbers)}", **options | changes)
        result = run.attempt()
        assert result.code in (0, 2, 3, 21), f"{changes} {result.err}"
        return outcome(run) if result.code == 0 else None

    usual = attempt()
    assert usual is not None
    assert attempt() == usual

    def is_ignored(key):
        flag, choices = settings[key]
        companions = COMPANIONS.get(key, {})
        before = attempt(**companions) if companions else None
        if before is None:
            before, companions = usual, {}
        return all(
            attempt(**companions | BOUNDS.get(key, {}) | {flag: value}) == before
            for value in other_values(key, choices, values[key])
        )

    tried = [key for key in settings if key not in exempt]
    with ThreadPoolExecutor(2) as pool:
        ignored = list(itertools.compress(tried, pool.map(is_ignored, tried)))
    assert not ignored, " ".join(ignored)
