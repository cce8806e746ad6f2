"""Augmentation of arrays: per-pixel targets move with their image, and real numbers move like bytes."""

import numpy as np
import pytest
import torch
from torch import nn

import lockstep
from on_disk import put_arrays

MOVES = [dict(flip=True), dict(crop_padding=2), dict(random_resized_crop=True, flip=True)]
COUNT = 16


@pytest.fixture
def batch_of(new_run, tmp_path):
    def read(x, y, **flags):
        put_arrays(tmp_path / "set", x=x, y=y)
        usual = dict(datadir=tmp_path / "set", image_size=None, mode="train", shuffle=False, train_steps=1)
        return new_run(**usual | flags).batches()[0]

    return read


@pytest.mark.parametrize("moves", MOVES, ids=str)
@pytest.mark.parametrize("kind", ["uint8", "float32"])
def test_a_mask_moves_with_its_image(kind, moves, batch_of, masks_model):
    masks = np.zeros((COUNT, 8, 8), np.uint8)
    for number, mask in enumerate(masks):
        mask[number % 4 :, : 2 + number % 3] = 1
    images, targets = batch_of(
        (255 * masks[:, None]).astype(kind), masks, model=masks_model, task="custom", **moves
    )
    images = images.reshape(targets.shape)
    assert not np.array_equal(targets, masks)
    assert set(targets.unique().tolist()) == {0, 1}
    certain = (images < 60) | (images > 195)  # the rest is an edge that was interpolated
    assert certain.double().mean() > 0.8
    assert torch.equal((images > 128)[certain], targets.bool()[certain])


@pytest.mark.parametrize("kind", ["uint8", "float32"])
def test_padding_adds_no_class_to_a_mask(kind, batch_of, masks_model):
    images, masks = np.full((COUNT, 1, 8, 8), 200, kind), np.ones((COUNT, 8, 8), np.uint8)
    images, targets = batch_of(images, masks, model=masks_model, task="custom", crop_padding=3)
    assert targets.unique().tolist() == [1]
    assert images.unique().tolist() == [200]


def test_a_preset_moves_no_image_away_from_its_coordinates(new_run, tmp_path):
    put_arrays(tmp_path / "set", x=np.zeros((4, 6, 6, 3), np.uint8), y=np.zeros((4, 2)))
    model = tmp_path / "points.pt2"
    lockstep.export(nn.Sequential(nn.Flatten(), nn.Linear(108, 2)), torch.zeros(2, 3, 6, 6), model)
    run = new_run(
        experiment="cifar10", datadir=tmp_path / "set", model=model, task="regression", train_steps=1
    )
    run.attempt().expect(2, "coordinates", "--augment=false")
    run.train(augment=False)


@pytest.mark.parametrize("moves", MOVES, ids=str)
@pytest.mark.parametrize("layout", ["NHW", "NCHW", "NHWC"])
def test_real_numbers_move_as_bytes_do(layout, moves, batch_of):
    pixels = np.random.default_rng(0).integers(
        256, size=(COUNT, 8, 8, 1 if layout == "NHW" else 3), dtype=np.uint8
    )
    labels = np.arange(COUNT) % 2
    expected, _ = batch_of(pixels, labels, image_size=8, channels=pixels.shape[3], **moves)
    arrange = {"NHW": lambda x: x[..., 0], "NCHW": lambda x: x.transpose(0, 3, 1, 2), "NHWC": lambda x: x}[
        layout
    ]
    seen, _ = batch_of(arrange(pixels).astype("float32"), labels, **moves)
    assert np.abs(seen.numpy() - arrange(expected.numpy())).max() <= 1


def test_a_map_that_does_not_cover_the_image_is_refused(new_run, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Unflatten(1, (4, 2)))
    lockstep.export(model, torch.zeros(2, 1, 6, 6), tmp_path / "points.pt2")
    put_arrays(tmp_path / "set", x=np.zeros((4, 6, 6), np.uint8), y=np.zeros((4, 4, 2)))
    run = new_run(
        datadir=tmp_path / "set", model=tmp_path / "points.pt2", task="regression", flip=True, train_steps=1
    )
    run.attempt().expect(2, "[4, 2] does not cover", "--augment=false")
    run.train(flip=None)
