"""Decoding and transforms, against Pillow and torchvision."""

import itertools
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as T

from harness import to_pixels

SIDE = 24


def picture(height=SIDE, width=SIDE):
    coarse = np.random.default_rng(0).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "images/train/only"
    path.mkdir(parents=True)
    return path


@pytest.fixture
def new_reader(new_run, folder):
    flags = dict(
        datadir=folder.parent.parent,
        mode="train",
        channels=3,
        image_size=SIDE,
        shuffle=False,
        hidden_sizes=1,
        num_classes=2,
        train_steps=None,
        epochs=1,
        cache_dir=folder.parent.parent.parent / "cache",
    )
    return lambda **changes: new_run(**flags | changes)


def seen_by(run):
    side = run.options["image_size"]
    return to_pixels(run.record()("train-inputs", 0, 3 * side * side)).view(-1, 3, side, side)


def as_tensor(image):
    return T.pil_to_tensor(image.convert("RGB")).long()


def png(width, height, depth, colour, rows):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def test_every_ordinary_kind_of_image_reads_as_in_pillow(new_reader, folder):
    kinds = [("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")] + [
        ("JPEG", "RGB", {"progressive": True, "subsampling": 0})
    ]
    kinds += [("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")] + [
        ("PNG", "P", {"transparency": 3, "bits": 4})
    ]
    kinds += [("WEBP", "RGB", {}), ("WEBP", "RGBA", {"lossless": True})] + [
        ("BMP", mode, {}) for mode in ("RGB", "RGBA", "L", "P", "1")
    ]
    for number, (kind, mode, options) in enumerate(kinds):
        image = picture().quantize(16) if mode == "P" else picture().convert(mode)
        if "A" in mode:
            image.putalpha(100)
        image.save(folder / f"{number:02}.JPEG", kind, **options)  # whatever the name says
    ycck = bytearray((folder / "02.JPEG").read_bytes())
    ycck[ycck.index(b"Adobe") + 11] = 2
    (folder / "50.jpg").write_bytes(ycck)
    (folder / "51.jpg").write_bytes((folder / "00.JPEG").read_bytes() + b"trailer")
    expected = [as_tensor(Image.open(path)) for path in sorted(folder.iterdir())]

    deep = np.asarray(picture()).astype(">u2") * 257
    (folder / "60.png").write_bytes(png(SIDE, SIDE, 16, 2, [row.astype(">u2").tobytes() for row in deep]))
    (folder / "61.png").write_bytes(
        png(SIDE, SIDE, 16, 0, [row.astype(">u2").tobytes() for row in deep[..., 0]])
    )
    expected += [as_tensor(picture()), as_tensor(picture().getchannel(0))]
    assert (seen_by(new_reader()) - torch.stack(expected)).abs().max() <= 1


def run_length_bmp(image, bits):
    """Each row is a run of its first two pixels, and then the rest as they are."""
    body = b""
    for row in np.asarray(image)[::-1]:
        rest = row[2:] if bits == 8 else row[2::2] << 4 | row[3::2]
        body += bytes([1, row[0], 1, row[1]] if bits == 8 else [2, row[0] << 4 | row[1]])
        body += bytes([0, SIDE - 2]) + rest.tobytes() + bytes(len(rest) % 2) + b"\0\0"
    palette = b"".join(bytes([*image.getpalette()[3 * i : 3 * i + 3][::-1], 0]) for i in range(16))
    header = struct.pack(
        "<IiiHHIIiiII", 40, SIDE, SIDE, 1, bits, {8: 1, 4: 2}[bits], len(body) + 2, 0, 0, 16, 0
    )
    return b"BM" + struct.pack("<III", 120 + len(body), 0, 118) + header + palette + body + b"\0\1"


def test_the_other_kinds_that_image_folder_takes_read_as_in_pillow(new_reader, folder):
    second = dict(save_all=True, append_images=[picture().rotate(90)])
    kinds = [("tif", mode, {}) for mode in ("RGB", "RGBA", "L", "P", "1", "CMYK")]
    kinds += [
        ("tiff", "RGB", {"compression": name}) for name in ("tiff_lzw", "packbits", "tiff_adobe_deflate")
    ]
    kinds += [
        ("tif", "RGB", {"tiffinfo": {0x0112: 6}}),
        ("gif", "P", {"interlace": False}),
        ("gif", "P", {"transparency": 3}),
    ]
    kinds += [("ppm", "RGB", {}), ("pgm", "L", {}), ("pbm", "1", {})]
    kinds += [(extension, "RGB", second) for extension in ("tif", "gif", "webp", "png")]
    for number, (extension, mode, options) in enumerate(kinds):
        image = picture().quantize(16) if mode == "P" else picture().convert(mode)
        if "A" in mode:
            image.putalpha(100)
        image.save(folder / f"{number:02}.{extension}", **options)
    for bits in (4, 8):
        (folder / f"3{bits}.bmp").write_bytes(run_length_bmp(picture().quantize(16), bits))
    (folder / "40.ppm").write_text(
        f"P3\n# by hand\n{SIDE} {SIDE}\n15\n"
        + " ".join(map(str, np.asarray(picture()).flatten() // 16))
        + "\n"
    )
    picture().save(folder / "41.jpg")
    (folder / "41.jpg").write_bytes((folder / "41.jpg").read_bytes().replace(b"\xff\xda", b"\1\2\xff\xda"))
    expected = torch.stack([as_tensor(Image.open(path)) for path in sorted(folder.iterdir())])
    assert (seen_by(new_reader()) - expected).abs().amax((1, 2, 3)).le(1).tolist() == [True] * len(expected)


def test_exif_orientation_is_applied_on_request(new_reader, folder):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        picture(SIDE, SIDE + 8).save(folder / f"{orientation}.jpg", exif=exif)
    images = [Image.open(path) for path in sorted(folder.iterdir())]
    for upright in (False, True):
        expected = [
            as_tensor(T.center_crop(ImageOps.exif_transpose(image) if upright else image, SIDE))
            for image in images
        ]
        assert torch.equal(seen_by(new_reader(exif_orientation=upright)), torch.stack(expected))


@pytest.mark.parametrize(
    ("side", "resize", "cache"), [(224, 256, False), (224, 256, True), (64, 0, False), (32, 40, False)]
)
def test_resize_and_centre_crop_of_real_photos(side, resize, cache, new_reader, folder, real_data):
    photos = sorted(
        path for path in (real_data / "photos").iterdir() if path.suffix.lower() in (".jpg", ".jpeg")
    )[::5]
    for path in photos:
        (folder / path.name).symlink_to(path)
    expected = torch.stack(
        [
            as_tensor(T.center_crop(T.resize(Image.open(path).convert("RGB"), resize or side), side))
            for path in photos
        ]
    )
    errors = (
        (seen_by(new_reader(image_size=side, resize_size=resize, cache=cache)) - expected)
        .abs()
        .double()
        .mean((1, 2, 3))
    )
    assert errors.max() < 2


@pytest.mark.parametrize("kind", ["png", "jpg"])
def test_random_resized_crops_are_torchvisions(kind, new_reader, folder):
    noise = np.random.default_rng(0).integers(256, size=(18, 22, 3), dtype=np.uint8)
    Image.fromarray(noise).save(folder / f"0.{kind}")
    image = Image.open(folder / f"0.{kind}")
    boxes = [
        (y, x, h, w)
        for h, w in itertools.product(range(3, 19), range(3, 23))
        for y in range(19 - h)
        for x in range(23 - w)
        if 0.6 < w / h < 1.6
    ]
    crops = torch.stack([as_tensor(T.resized_crop(image, *box, [8, 8])) for box in boxes]).flatten(1).float()
    seen = seen_by(
        new_reader(image_size=8, random_resized_crop=True, flip=True, epochs=300, checkpoint_interval=300)
    ).float()
    errors, nearest = (
        torch.stack([torch.cdist(view.flatten(1), crops, p=float("inf")) for view in (seen, seen.flip(3))], 1)
        .flatten(1)
        .min(1)
    )
    assert errors.max() <= 1
    assert 110 < (nearest >= len(boxes)).sum() < 190

    ours = torch.tensor(boxes)[nearest % len(boxes)].double()
    theirs = torch.tensor(
        [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    ).double()
    assert ((ours.mean(0) - theirs.mean(0)).abs() < 4 * theirs.std(0) / 300**0.5).all()


def test_a_crop_of_a_large_jpeg_matches_that_of_its_pixels(new_reader, folder, real_data):
    for path in sorted((real_data / "photos").glob("n*"))[::10]:
        Image.open(path).convert("RGB").save(folder / f"{path.stem}.jpg", quality=95)
    flags = dict(image_size=56, random_resized_crop=True, epochs=3)
    in_part = seen_by(new_reader(**flags))
    for path in folder.iterdir():
        Image.open(path).copy().save(path, "BMP")
    assert len(in_part) > 0
    assert (in_part - seen_by(new_reader(**flags))).abs().double().mean((1, 2, 3)).max() < 2


def test_damaged_files_are_named(new_reader, folder):
    def refused(content, *words):
        (folder / "bad.png").write_bytes(content)
        new_reader(image_size=4, resize_size=64).attempt().expect(
            2, "only/bad.png", "--skip_bad_files", *words
        )

    for kind in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"):
        picture(200, 200).save(folder / "bad.png", kind)
        whole = (folder / "bad.png").read_bytes()
        refused(whole[: len(whole) * 9 // 10])
    refused(b"", "empty")
    refused(b"<html>", "not a JPEG")
    refused(png(100_000, 100_000, 8, 2, []), "limit of 134217728 pixels")


def test_skipped_files_move_no_other_sample(new_reader, folder):
    for number in range(10):
        Image.new("RGB", (2, 2), (number, 0, 0)).save(folder / f"{number}.png")
    (folder.parent.parent / "val").symlink_to("train")
    for number in (1, 4, 5, 6, 7):
        (folder / f"{number}.png").write_bytes(b"")
    flags = dict(
        image_size=2,
        global_batch_size=4,
        skip_bad_files=True,
        mode="train_and_eval",
        num_classes=3,
        hidden_sizes=8,
    )
    pair, alone = new_reader(**flags), new_reader(**flags)
    read = pair.record(2)
    assert [to_pixels(read("train-inputs", rank, 12))[:, 0].tolist() for rank in (0, 1)] == [
        [0, 8],
        [2, 3, 9],
    ]
    result = alone.attempt().expect(0, "left out of training 5 times")
    assert result.err.count("train/only/4.png") == 1
    assert pair.column("loss") == pytest.approx(alone.column("loss"), abs=1e-12)
    assert [(line["count"], line["skipped_files"]) for line in pair.lines("eval")] == [(5, 5)]
    for path in folder.iterdir():
        path.write_bytes(b"")
    new_reader(**flags).attempt(2).expect(2, "every file is bad")


def test_the_cache_is_shared_and_never_stale(new_reader, folder, tmp_path):
    for number in range(6):
        picture(50 + number, 70).save(folder / f"{number}.png")
    first = new_reader(cache=True).train(2)
    (cache,) = (tmp_path / "cache").iterdir()
    written = cache.stat().st_mtime_ns
    before = seen_by(new_reader(cache=True))
    assert cache.stat().st_mtime_ns == written

    with cache.open("r+b") as file:
        file.seek(100)
        file.write(b"damage")
    Image.new("RGB", (30, 30), "red").save(folder / "3.png")
    before[3] = as_tensor(Image.new("RGB", (SIDE, SIDE), "red"))
    assert torch.equal(seen_by(new_reader(cache=True)), before)
    first.attempt(cache=False, epochs=2).expect(2, "training data set")
    new_reader(mode="bench_data", epochs=2).attempt(2).expect(0, "epoch 1  6 samples", "samples/s")
