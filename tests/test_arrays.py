"""Each member of a training array is its solo run."""

import collections
import csv
import json

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lockstep
import zoo
from harness import assert_close, write_images

OPTIMIZERS = {
    "sgd": dict(
        lr=[0.05, 0.02, 0.01],
        momentum=[0.9, 0, 0.5],
        weight_decay=[0, 0.1, 0.01],
        clip_norm=[0, 0.1, 1],
        init_seed=[1, 2, 2],
    ),
    "adam": dict(
        lr=[0.01, 0.003], beta1=[0.9, 0.5], beta2=[0.99, 0.9], eps=[1e-4, 1e-3], amsgrad=True, momentum=None
    ),
    "adamw": dict(lr=0.01, eps=1e-4, weight_decay=[0.1, 1], momentum=None, ema_decay=0.9),
    "adadelta": dict(
        lr=1, rho=[0.9, 0.5], lr_scheduler_type="step", step_size=[1, 2], gamma=[0.5, 0.1], momentum=None
    ),
}
RATES = {"lr": [0.02, 0.005]}


def check_members(new_run, settings, variants, ranks=1, **common):
    """Trains an array for each variant, and compares every member with its solo run."""
    arrays = [new_run(**common | settings | variant) for variant in variants]
    results = [array.attempt(ranks).expect(0) for array in arrays]
    for member in range(max(len(value) for value in settings.values() if isinstance(value, list))):
        own = {name: value[member] if isinstance(value, list) else value for name, value in settings.items()}
        solo = new_run(**common | own).train(ranks)
        for array in arrays:
            assert_close(array.weights(member), solo.weights())
            for event in ("train", "eval"):
                losses = [line["loss"] for line in array.lines(event) if line["member"] == member]
                assert losses == pytest.approx(solo.column("loss", event), abs=1e-8)
    return results


FUSED, IN_TURN = {"fusion": "on"}, {"fusion": "off"}


@pytest.mark.parametrize(
    ("optimizer", "ranks"), [("sgd", 1), ("sgd", 2), ("adam", 2), ("adamw", 1), ("adadelta", 1)]
)
def test_every_optimizer_on_the_mnist_network(optimizer, ranks, new_run, tmp_path):
    write_images(tmp_path / "data", (16, 16), train=102)
    variants = [FUSED, IN_TURN, FUSED | {"unfused": "conv2,bn1,fc1", "shard_update": "on", "bucket_mb": 0.01}]
    check_members(
        new_run, OPTIMIZERS[optimizer], variants, ranks, model="mnist", image_size=16, optimizer=optimizer
    )


@pytest.mark.parametrize(
    ("model", "ranks"), [("mobilenet_v3_small", 2), pytest.param("resnet18", 1, marks=pytest.mark.large)]
)
def test_deep_networks(model, ranks, new_run, tmp_path):
    write_images(tmp_path / "data", (16, 16, 3), train=64, test=8)
    # Small rates: at usual ones these networks double a rounding error every step or two.
    check_members(
        new_run,
        {"lr": [2e-4, 1e-4]},
        [FUSED],
        ranks,
        model=model,
        image_size=16,
        channels=3,
        sync_batchnorm=True,
        checkpoint_interval=20,
        validation_interval=20,
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_imported_transformer(ranks, new_run, tmp_path):
    arrays = zoo.text_data()
    lockstep.export(zoo.Transformer(), (arrays["tokens"], arrays["padding"]), tmp_path / "m.pt2")
    variants = [FUSED, FUSED | {"unfused": "layer.self_attn,embed"}]
    results = check_members(
        new_run,
        RATES,
        variants,
        ranks,
        model=tmp_path / "m.pt2",
        datadir=zoo.write_arrays(tmp_path / "text", **arrays),
        image_size=None,
    )
    assert "no fused form" not in results[0].out


def test_imported_convolutions_of_every_kind(new_run, tmp_path):
    lockstep.export(zoo.Convolutional(), torch.randn(2, 1, 6, 6), tmp_path / "m.pt2")
    results = check_members(
        new_run, RATES, [FUSED, FUSED | {"channels_last": False}], model=tmp_path / "m.pt2"
    )
    assert "no fused form" not in results[0].out


def test_an_lstm_runs_member_by_member_and_says_so_once(new_run, tmp_path):
    arrays = zoo.series_data()
    lockstep.export(zoo.Stateful(), arrays["x"].float(), tmp_path / "m.pt2")
    flags = dict(
        model=tmp_path / "m.pt2",
        task="regression",
        datadir=zoo.write_arrays(tmp_path / "series", **arrays),
        image_size=None,
    )
    fused, _ = check_members(new_run, RATES, [FUSED, IN_TURN], 2, **flags)
    (line,) = [line for line in fused.out.splitlines() if "no fused form" in line]
    assert "lstm" in line


@pytest.mark.parametrize("kind", ["convolutional", "transformer"])
def test_fused_calls_do_not_grow_with_the_members(kind, new_run, tmp_path):
    arrays, flags = (
        zoo.text_data(),
        dict(
            model=tmp_path / "m.pt2",
            mode="train",
            dtype="float32",
            train_steps=3,
            profile_step=2,
            profile_steps=1,
            profile_operators=True,
        ),
    )
    if kind == "transformer":
        lockstep.export(zoo.Transformer(), (arrays["tokens"], arrays["padding"]), flags["model"])
        flags |= dict(datadir=zoo.write_arrays(tmp_path / "text", **arrays), image_size=None)
    else:
        lockstep.export(zoo.Convolutional(0.5), torch.randn(2, 1, 6, 6), flags["model"])
    watched = [
        "convolution",
        "convolution_backward",
        "linear",
        "addmm",
        "bmm",
        "baddbmm",
        "native_batch_norm",
        "native_group_norm",
        "native_layer_norm",
        "scaled_dot_product_attention",
        "embedding",
        "avg_pool2d",
        "dropout",
    ]

    def calls(members, fusion, **more):
        run = new_run(**flags, **more, lr=[0.01] * members, fusion=fusion).train()
        (trace,) = run.folder.glob("profile-*.json")
        names = [
            event["name"].removeprefix("aten::") for event in json.loads(trace.read_text())["traceEvents"]
        ]
        return collections.Counter(name for name in names if name in watched)

    few = calls(2, "on")
    assert few["scaled_dot_product_attention" if kind == "transformer" else "convolution"] > 0
    assert calls(7, "on") == few
    assert calls(7, "off", own_kernels=False).total() > 3 * few.total()


@pytest.mark.parametrize("fusion", ["on", "off"])
def test_a_member_that_blows_up_is_frozen_and_the_rest_are_untouched(fusion, new_run):
    flags = dict(model="normalised_mlp", fusion=fusion, drop_last=True)
    run = new_run(**flags, lr=[0.05, 1e200, 0.01])
    result = run.attempt(2, train_steps=10).expect(0, "diverged at step 2")
    assert result.err.count("member 1 (lr=1.0e+200) has diverged") == 1
    frozen = run.weights(1)
    run.train(2)
    assert_close(run.weights(1), frozen, 0)
    assert all(tensor.isfinite().all() for tensor in frozen.values())
    healthy = new_run(**flags, lr=[0.05, 0.02, 0.01]).train(2)
    for member in (0, 2):
        assert_close(run.weights(member), healthy.weights(member), 0)
    assert [line["step"] for line in run.lines("train") if line["member"] == 1] == [1]
    new_run(**flags, lr=[1e200, 1e201]).attempt().expect(3, "every member")


@pytest.mark.parametrize("fusion", ["on", "off"])
def test_an_array_resumes_exactly_with_dropout_and_loss_scaling(fusion, new_run):
    flags = dict(lr=[0.05, 0.02], init_seed=[1, 2], dropout=0.3, dtype="float32", amp=True, fusion=fusion)
    whole, parts = new_run(**flags).train(2), new_run(**flags).train(2, train_steps=9).train(2)
    for name in ("model-0", "model-1", "optimizer-0", "optimizer-1"):
        assert_close(*(load_file(run.checkpoints()[-1] / f"{name}.safetensors") for run in (whole, parts)), 0)
    assert parts.column("loss") == whole.column("loss")
    parts.attempt(lr=[0.05, 0.02, 0.01], init_seed=1, allow_change="lr,init_seed").expect(
        2, "2 members, not 3"
    )


def test_an_array_goes_on_with_other_ranks_and_fusion_and_as_a_recorded_step(new_run):
    whole = new_run(**RATES).train()
    parts = (
        new_run(**RATES).train(3, train_steps=9, shard_update="on").train(2, {"TEST_REPLAY": -1}, fusion="on")
    )
    for member in (0, 1):
        assert_close(parts.weights(member), whole.weights(member))


def test_members_draw_their_own_dropout(new_run):
    run = new_run(lr=[0.05, 0.05], dropout=0.5, fusion="on", train_steps=1).train()
    assert len(set(run.column("loss"))) == 2


def test_reports(new_run):
    run = new_run(
        lr=[0.001, 0.1, 0.03], hfta=True, datadir=None, image_size=28, generated_samples=320, log_steps=10
    )
    table = run.attempt().expect(0).out.split("place  member")[1].splitlines()[1:4]
    last = {line["member"]: line for line in run.lines("eval")}
    assert [int(row.split()[2]) for row in table] == sorted(
        last, key=lambda member: -last[member]["accuracy"]
    )
    rows = list(csv.DictReader((run.folder / "eval.csv").open()))
    assert [float(row["acc:top1"]) for row in rows] == pytest.approx(
        [last[member]["accuracy"] / 100 for member in range(3)]
    )
    rows = list(csv.reader((run.folder / "convergence.csv").open()))
    assert rows[0] == ["", "0.001", "0.1", "0.03"]
    assert [float(cell) for row in rows[1:] for cell in row[1:]] == run.column("loss")
    board = EventAccumulator(str(run.folder / "tensorboard/member-1")).Reload()
    assert [event.value for event in board.Scalars("LearningRate")] == pytest.approx([0.1, 0.1])
    first, second = (line for line in run.lines("train") if line["member"] == 0)
    assert second["rate"] == pytest.approx(3 * 160 / (second["time"] - first["time"]), rel=0.3)


def test_lists_of_different_lengths_are_named(new_run):
    new_run(lr=[1, 2, 3], momentum=[0.1, 0.2]).attempt(2).expect(2, "--lr has 3", "--momentum has 2")
    new_run(**RATES, unfused="fc9").attempt().expect(2, "'fc9' matches no module")
