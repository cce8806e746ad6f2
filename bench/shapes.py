"""Generated point clouds and clips, stored as the real sets are, and how well the presets learn them."""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from bench.throughput import train

SYNSETS = {"Lamp": "03636649", "Table": "04379243"}
DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
CUBE_CORNERS = np.array([[x, y, z] for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)], float)
CUBE_FACES = [(0, 1, 3, 2), (4, 5, 7, 6), (0, 1, 5, 4), (2, 3, 7, 6), (0, 2, 6, 4), (1, 3, 7, 5)]


def furniture(category: str, random: np.random.Generator, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Boxes stacked along y, and each point's box from 1: a foot, a pole and a shade, or a leg and a top."""
    boxes = [(0.5, 0.1), (0.05, 1.2), (0.3, 0.4)] if category == "Lamp" else [(0.1, 0.8), (0.9, 0.08)]
    widths, heights = (np.array(boxes) * random.uniform(0.8, 1.25, (len(boxes), 2))).T
    parts = np.arange(points) % len(boxes)
    cloud = random.uniform(-1, 1, (points, 3)) * widths[parts, None]
    cloud[:, 1] = np.cumsum(heights)[parts] - random.uniform(0, 1, points) * heights[parts]
    return cloud, parts + 1


def write_shapenet(folder: Path, train_count: int, test_count: int, points: int = 300) -> None:
    random = np.random.default_rng(0)
    (folder / "train_test_split").mkdir(parents=True)
    (folder / "synsetoffset2category.txt").write_text("".join(f"{k}\t{v}\n" for k, v in SYNSETS.items()))
    for split, count in (("train", train_count), ("test", test_count)):
        names = []
        for number in range(count):
            category, synset = list(SYNSETS.items())[number % len(SYNSETS)]
            cloud, parts = furniture(category, random, points)
            for kind, ending, values, form in (
                ("points", "pts", cloud, "%.5f"),
                ("points_label", "seg", parts, "%d"),
            ):
                (folder / synset / kind).mkdir(parents=True, exist_ok=True)
                np.savetxt(folder / synset / kind / f"{split}{number}.{ending}", values, form)
            names.append(f"shape_data/{synset}/{split}{number}")
        (folder / f"train_test_split/shuffled_{split}_file_list.json").write_text(json.dumps(names))


def write_modelnet(folder: Path, train_count: int, test_count: int) -> None:
    """OFF meshes of boxes, in three proportions."""
    random = np.random.default_rng(0)
    proportions = {"cube": (1, 1, 1), "post": (0.3, 1, 0.3), "slab": (1, 0.3, 1)}
    for split, count in (("train", train_count), ("test", test_count)):
        for number in range(count):
            name, sides = list(proportions.items())[number % len(proportions)]
            corners = CUBE_CORNERS * sides * random.uniform(0.8, 1.25, 3)
            rows = [("OFF",), (8, 6, 0), *corners.round(5), *((4, *face) for face in CUBE_FACES)]
            (folder / name / split).mkdir(parents=True, exist_ok=True)
            (folder / name / split / f"{number}.off").write_text(
                "".join(" ".join(map(str, row)) + "\n" for row in rows)
            )


def moving_square(direction: str, random: np.random.Generator, frames: int, side: int) -> np.ndarray:
    """It wraps round the edges, so no single frame tells the direction."""
    square = np.zeros((side, side, 3), np.uint8)
    square[: side // 4, : side // 4] = random.integers(100, 200, 3)
    start, step = random.integers(side, size=2), 2 * np.array(DIRECTIONS[direction])
    clip = np.stack([np.roll(square, start + frame * step, (0, 1)) for frame in range(frames)])
    return clip + random.integers(40, size=clip.shape, dtype=np.uint8)


def write_clips(folder: Path, count: int, frames: int = 6, side: int = 32, as_arrays: bool = False) -> None:
    """One split."""
    random = np.random.default_rng(count)
    for number in range(count):
        direction = list(DIRECTIONS)[number % len(DIRECTIONS)]
        clip = moving_square(direction, random, frames, side)
        place = folder / direction / f"clip{number:04}"
        (place.parent if as_arrays else place).mkdir(parents=True, exist_ok=True)
        if as_arrays:
            np.save(place.with_suffix(".npy"), clip)
            continue
        for frame, pixels in enumerate(clip, start=1):
            Image.fromarray(pixels).save(place / f"frame{frame}.png")


def report() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_shapenet(scratch / "parts", 128, 64)
        write_modelnet(scratch / "meshes", 192, 96)
        write_clips(scratch / "clips/train", 256)
        write_clips(scratch / "clips/val", 128)
        points = {"num_points": 128, "batch_size": 8, "feature_transform": True, "num_epochs": 6}
        for experiment, data, flags in (
            ("pointnet_cls", "meshes", points),
            ("pointnet_seg", "parts", points),
            ("video", "clips", {"image_size": 32, "width": 16, "num_epochs": 10}),
        ):
            last = train(scratch / experiment, 2, experiment=experiment, datadir=scratch / data, **flags)[-1]
            print(
                experiment,
                {key: round(last[key], 1) for key in ("accuracy", "mean_iou") if key in last},
                flush=True,
            )
