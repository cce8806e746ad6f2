"""Small data sets in the layouts that people bring."""

import io
import tarfile

import numpy as np
from PIL import Image

CLASSES = ["ant", "bee", "cat"]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def noise_png(number, side=6):
    pixels = np.random.default_rng(number).integers(256, size=(side, side, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def put_images(folder, pattern, count=12, first=0):
    """`pattern` may use {number} and its {name} among CLASSES."""
    for number in range(first, first + count):
        put(folder / pattern.format(number=number, name=CLASSES[number % 3]), noise_png(number))


def put_list(path, header, row, count=12, first=0):
    """`row` may use {number}, its class as {label} and {name}, and a fraction {value}."""
    rows = (
        row.format(number=number, label=number % 3, name=CLASSES[number % 3], value=number / 8)
        for number in range(first, first + count)
    )
    put(path, "".join(f"{line}\n" for line in [header, *rows] if line))


def put_shard(path, members, compression=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, f"w:{compression}") as tar:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def shard_members(count=12, first=0, field="cls", label="{label}"):
    for number in range(first, first + count):
        yield f"{number}.{field}", label.format(label=number % 3, name=CLASSES[number % 3]).encode()
        yield f"{number}.png", noise_png(number)


def put_arrays(folder, **arrays):
    """The same arrays for training and for evaluation."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in arrays.items():
        for split in ("train", "val"):
            np.save(folder / f"{name}_{split}.npy", values)
