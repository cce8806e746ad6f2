"""--mode predict, on the trainer's own readers."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import lockstep
from harness import Run
from on_disk import CLASSES, noise_png, put, put_arrays, put_images, put_list, put_shard

COUNT = 10


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    put_images(folder / "set", "{name}/{number}.png")
    model = nn.Sequential(nn.Conv2d(3, 3, 6), nn.Flatten())
    lockstep.export(model, torch.zeros(2, 3, 6, 6), folder / "m.pt2", loss=nn.CrossEntropyLoss())
    flags = dict(
        model=folder / "m.pt2", datadir=folder / "set", mean=0.3, dtype="float64", train_steps=2, device="cpu"
    )
    run = Run(folder / "run", validation_fraction=0.25, **flags).train()
    model.double().load_state_dict(run.weights())
    put_images(folder / "new", "{number}.png", COUNT)
    pixels = np.stack([Image.open(folder / f"new/{number}.png") for number in range(COUNT)])
    return (
        run,
        pixels,
        model((torch.from_numpy(pixels).permute(0, 3, 1, 2).double() / 255 - 0.3) / 0.5).detach(),
    )


def loose(folder, _):
    put_images(folder, "{number}.png", COUNT)


def competition(folder, _):
    put_images(folder, "test/{number}.png", COUNT)
    put_list(folder / "test.csv", "id,width", "{number},6", COUNT)
    put_images(folder, "train/a{number}.png")
    put_list(folder / "train.csv", "id,width,label", "a{number},6,{name}")


def shard(folder, _):
    put_shard(folder / "test.tar", [(f"{number}.png", noise_png(number)) for number in range(COUNT)])


def array(folder, pixels):
    folder.mkdir()
    np.save(folder / "x_test.npy", pixels)


def table_of(run, suffix=""):
    with (run.folder / f"predictions{suffix}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("write", "ranks", "file"),
    [(loose, 3, "{}/3.png"), (competition, 2, "{}/test/3.png"), (shard, 1, "3"), (array, 2, "3")],
)
def test_every_sample_is_predicted_once_and_in_order_without_labels(write, ranks, file, trained, tmp_path):
    source, pixels, expected = trained
    write(tmp_path / "set", pixels)
    flags = dict(
        mode="predict",
        init_checkpoint=source.folder,
        datadir=tmp_path / "set",
        batch_size=3,
        cache_dir=tmp_path,
    )
    run = Run(tmp_path / "run", **flags).train(ranks)
    torch.testing.assert_close(
        load_file(run.folder / "predictions.safetensors"), {"predictions": expected}, rtol=0, atol=1e-8
    )
    rows, (chances, classes) = table_of(run), expected.softmax(1).max(1)
    assert [row["class"] for row in rows] == [CLASSES[number] for number in classes]
    assert [float(row["probability"]) for row in rows] == pytest.approx(chances.tolist(), abs=1e-6)
    assert rows[3]["file"] == file.format(tmp_path / "set")


def test_each_member_has_its_files_and_names_stay_text(new_run, tmp_path):
    for number, name in enumerate(["=cmd()", "a, b"]):
        put(tmp_path / f"set/train/{name}/0.png", noise_png(number))
        put(tmp_path / f"set/test/{number}.png", noise_png(number))
    run = new_run(datadir=tmp_path / "set", lr=[0.05, 0.01]).train(mode="train").train(2, mode="predict")
    assert [row["class"] for row in table_of(run, "-0")] == ["'=cmd()", "a, b"]
    assert table_of(run, "-0") != table_of(run, "-1")


def test_a_built_in_regression_keeps_its_outputs(new_run, tmp_path):
    x, y = np.eye(4), np.arange(8.0).reshape(4, 2)
    put_arrays(tmp_path / "set", x=x, y=y)
    run = new_run(datadir=tmp_path / "set", image_size=None, task="regression", lr=0.001).train()
    (tmp_path / "set/y_val.npy").unlink()
    outputs = load_file(run.train(mode="predict").folder / "predictions.safetensors")["predictions"]
    assert np.square(outputs.numpy() - y).mean() == pytest.approx(run.column("mse", "eval")[-1], abs=1e-8)
    assert not (run.folder / "predictions.csv").exists()


def test_a_damaged_file_leaves_no_predictions(trained, tmp_path):
    loose(tmp_path / "set", None)
    put(tmp_path / "set/9.png", "")
    run = Run(
        tmp_path / "run",
        mode="predict",
        init_checkpoint=trained[0].folder,
        datadir=tmp_path / "set",
        batch_size=2,
    )
    run.attempt().expect(2, "9.png")
    run.attempt(skip_bad_files=True).expect(2, "a row for every sample")
    assert not list(run.folder.glob("predictions*[sv]"))
