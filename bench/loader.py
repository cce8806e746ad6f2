"""The image loader on one core, beside torchvision; and the memory of a large index."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from bench.throughput import verdict

COPIES = 10
EPOCHS = 3
INDEXED_FILES = 1_300_000
FLAGS = [
    "--experiment=imagenet",
    "--model=mlp",
    "--hidden_sizes=1",
    "--mode=bench_data",
    "--device=cpu",
    "--num_workers=0",
]


def on_one_core(command: list[str]) -> str:
    core = str(min(os.sched_getaffinity(0)))
    return subprocess.check_output(["taskset", "-c", core, *command], text=True, timeout=900)


def trainer_rate(folder: Path, *flags: str) -> float:
    """Of the last epoch, when the files, and any cache, are in memory."""
    log = on_one_core(["trainer", *FLAGS, f"--datadir={folder}", f"--epochs={EPOCHS}", *flags])
    return float(re.findall(r"(\d+) samples/s", log)[-1])


def peer(folder: str, kind: str) -> None:
    import torch
    from torchvision import datasets, io, transforms
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    if kind == "pillow":
        steps = [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(0.5, 0.5),
        ]
        images = datasets.ImageFolder(folder, transforms.Compose(steps))
    else:
        steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
        images = datasets.ImageFolder(
            folder, v2.Compose(steps), loader=lambda path: io.decode_image(path, "RGB")
        )
    for _ in range(2):
        began = time.perf_counter()
        for _ in torch.utils.data.DataLoader(images, 128, shuffle=True):
            pass
    print(len(images) / (time.perf_counter() - began))


def index_memory(scratch: Path, photo: Path) -> None:
    """ImageNet's count of classes and files and its length of names, as links to one class of tiny images."""
    from PIL import Image

    (scratch / "class").mkdir()
    Image.open(photo).resize((8, 8)).save(scratch / "tiny.jpg")
    for number in range(INDEXED_FILES // 1000):
        os.link(scratch / "tiny.jpg", scratch / f"class/n01440764_{number:05}.JPEG")
    peaks = {}
    for classes in (1, 1000):
        (scratch / f"{classes}/train").mkdir(parents=True)
        for number in range(classes):
            (scratch / f"{classes}/train/n{number:08}").symlink_to(scratch / "class")
        log = on_one_core(
            ["trainer", *FLAGS, f"--datadir={scratch / str(classes)}", "--image_size=8", f"--epochs={EPOCHS}"]
        )
        peaks[classes] = [int(number) for number in re.findall(r"peak memory (\d+)", log)]
    added = peaks[1000][-1] - peaks[1][-1]
    print(f"an index of {INDEXED_FILES} files adds {added} MiB (target: under 150)")
    print(f"peak MiB by epoch: {peaks[1000]}")


def report(repeats: int) -> None:
    photos = sorted(Path(os.environ.get("LOCKSTEP_TEST_DATA", "unset"), "photos").glob("*.JPEG"))
    if not photos:
        raise SystemExit("the loader's benchmark needs $LOCKSTEP_TEST_DATA/photos/*.JPEG")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "photos")
        for copy in range(COPIES):
            (folder / str(copy)).mkdir(parents=True)
            for photo in photos:
                (folder / str(copy) / photo.name).symlink_to(photo.resolve())
        rounds = [
            [trainer_rate(folder), trainer_rate(folder, "--cache", f"--cache_dir={name}/cache")]
            + [
                float(on_one_core([sys.executable, "-m", "bench.loader", str(folder), kind]))
                for kind in ("pillow", "uint8")
            ]
            for _ in range(repeats)
        ]
        ours, cached, pillow, uint8 = map(median, zip(*rounds, strict=True))
        print(f"\nrandom resized crops at 224 px, images a second on one core, median of {repeats}")
        print(f"torchvision: {pillow:.0f} with Pillow, {uint8:.0f} in uint8")
        print(f"trainer {ours:.0f}: {verdict(ours / pillow, 2.5)} of Pillow")
        print(f"trainer {ours:.0f}: {verdict(ours / uint8, 1.6)} of uint8")
        print(f"cached {cached:.0f}: {verdict(cached / pillow, 8)} of Pillow", flush=True)
        index_memory(Path(name), photos[0])


if __name__ == "__main__":
    peer(*sys.argv[1:])
