"""What a start says of its data, and the contact sheet."""

import numpy as np
import pytest
from PIL import Image

from harness import execute, flags_of
from on_disk import put, put_arrays, put_images, put_list
from task_cases import Case


def test_a_start_says_what_it_understood(new_run, tmp_path):
    folder = tmp_path / "set"
    put_images(folder, "train_images/{number}.png", 17)
    put_list(folder / "train.csv", "image_id,label", "{number}.png,{name}", 11)
    put_list(folder / "val.csv", "image_id,label", "{number}.png,{name}", 6, 11)
    put(folder / "notes.txt", "")
    new_run(datadir=folder, train_steps=1, flip=True, crop_padding=1, mean=0.25).attempt(2).expect(
        0,
        f"training data: 11 samples from {folder}/train.csv, with images in 'image_id'",
        "(such as train_images/0.png) and labels in 'label'",
        f"evaluation data: 6 samples from {folder}/val.csv",
        f"not used in {folder}: notes.txt\n",
        "3 classes: ant (4), bee (4), cat (3)",
        "[1, 6, 6], scaled to [0, 1], then normalised with mean [0.25] and stddev [0.5]",
        "augmentation: shifts of up to 1 pixel, flips",
        "momentum 0.9",
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("transformer", ["wiki.train.tokens", "wiki.valid.tokens", "a sample is 6 tokens, of 15 words"]),
        ("tagger", ["19 samples from", "train.txt, with tags in column2, column3", "3 tags in column2: A ("]),
        ("pointnet_cls", ["training data: 19 samples", "3 categories", "12 points"]),
        ("video", ["training data: 19 samples", "4 classes", "augmentation: flips"]),
        ("multitask", ["task halves:", "2 classes: 0 (6), 1 (5)"]),
    ],
)
def test_every_task_says_what_it_understood(name, words, tmp_path):
    Case(name, tmp_path).run(train_steps=1).attempt().expect(0, *words)


def contact_sheet(run):
    """The tiles of the first six samples' row, and the page."""
    execute(["trainer", *flags_of(run.options), "--mode=doctor"]).expect(0, "contact-sheet.html")
    grid = np.asarray(Image.open(run.folder / "samples/contact-sheet.png"))[:128]
    return np.split(grid, grid.shape[1] // 128, 1), (run.folder / "samples/contact-sheet.html").read_text()


def test_the_contact_sheet_shows_augmented_samples_with_their_labels(new_run, tmp_path):
    colours = {"<b>red": (255, 0, 0), "blue": (0, 0, 255)}
    for name, colour in colours.items():
        (tmp_path / "set" / name).mkdir(parents=True)
        for number in range(4):
            image = Image.new("RGB", (6, 6))
            image.paste(colour, (0, 0, 3, 6))
            image.save(tmp_path / f"set/{name}/{number}.png")
    run = new_run(datadir=tmp_path / "set", channels=3, flip=True, validation_fraction=0.125)
    tiles, page = contact_sheet(run)
    captions = [part.split("</figcaption>")[0] for part in page.split("<figcaption>")[1:]]
    assert set(captions) == {"&lt;b&gt;red", "blue"}
    for tile, caption in zip(tiles, captions, strict=False):
        assert tuple(tile.max((0, 1))) == colours["blue" if caption == "blue" else "<b>red"]
    assert {bool(tile[0, 0].any()) for tile in tiles[: len(captions)]} == {False, True}
    run.train()


def test_the_contact_sheet_shows_a_mask_beside_its_image(new_run, tmp_path, masks_model):
    masks = np.random.default_rng(0).integers(2, size=(8, 8, 8), dtype=np.uint8)
    put_arrays(tmp_path / "set", x=255 * masks, y=masks)
    tiles, _ = contact_sheet(
        new_run(datadir=tmp_path / "set", model=masks_model, task="custom", image_size=8, flip=True)
    )
    assert len(tiles) == 16
    assert np.array_equal(tiles[::2], tiles[1::2])
