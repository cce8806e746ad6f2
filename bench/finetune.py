"""The fine-tune of docs/models.md, beside the same recipe in PyTorch.

Both sides get the same new head and the same order of samples, so that only the trainer differs.
"""

import json
import os
import random
import subprocess
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

PER_CLASS = {"train": 200, "test": 200}
SIDE, BATCH, EPOCHS, LR = 64, 64, 3, 1e-3
MEAN, STDDEV = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def unpack_part(folder: Path) -> None:
    taken: Counter[Path] = Counter()
    with tarfile.open(Path(os.environ.get("LOCKSTEP_TEST_DATA", "unset"), "cifar10-jpeg.tar.xz")) as archive:
        for member in archive:
            path = Path(*Path(member.name).parts[-3:])
            if member.isfile() and taken[path.parent] < PER_CLASS.get(path.parts[0], 0):
                taken[path.parent] += 1
                archive.extract(member.replace(name=str(path)), folder, filter="data")


def write_list(folder: Path, seed: int) -> list[Path]:
    """Returns the training images in the list's order."""
    paths = sorted(folder.glob("t*/*/*"))
    random.Random(seed).shuffle(paths)
    rows = [f"{path},{path.parent.name},{path.parts[-3]}\n" for path in paths]
    (folder / "list.csv").write_text("path,label,split\n" + "".join(rows))
    return [path for path in paths if path.parts[-3] == "train"]


def in_the_trainer(folder: Path, weights: str, seed: int) -> float:
    flags = {
        "model": folder / "resnet18.pt2", "datadir": folder / "list.csv",
        "init_checkpoint": weights, "init_exclude": "fc",
        "mean": ",".join(map(str, MEAN)), "stddev": ",".join(map(str, STDDEV)), "shuffle": False,
        "optimizer": "adamw", "lr": LR, "lr_scheduler_type": "cosine", "global_batch_size": BATCH,
        "epochs": EPOCHS, "seed": seed, "sync_batchnorm": True, "model_dir": folder / f"run{seed}",
    }  # fmt: skip
    subprocess.run(
        ["mpirun", "-np", "2", "trainer", *(f"--{name}={value}" for name, value in flags.items())],
        check=True,
        stdout=subprocess.DEVNULL,
        timeout=1800,
    )
    return json.loads((folder / f"run{seed}/metrics.jsonl").read_text().splitlines()[-1])["accuracy"]


def in_pytorch(folder: Path, order: list[Path], head: object) -> float:
    import timm
    import torch
    from torchvision import datasets, transforms

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    plain = [transforms.Resize(SIDE), transforms.ToTensor(), transforms.Normalize(MEAN, STDDEV)]
    model.fc.load_state_dict(head)
    train = datasets.ImageFolder(folder / "train", transforms.Compose(plain))
    train.samples = [(path, train.class_to_idx[path.parent.name]) for path in order]
    batches = torch.utils.data.DataLoader(train, BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(batches))
    for _ in range(EPOCHS):
        for x, y in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()
    test = datasets.ImageFolder(folder / "test", transforms.Compose(plain))
    with torch.no_grad():
        return (
            100
            * sum(
                (model.eval()(x).argmax(1) == y).sum().item()
                for x, y in torch.utils.data.DataLoader(test, 200)
            )
            / len(test)
        )


def report(repeats: int) -> None:
    import timm
    import torch
    from huggingface_hub import hf_hub_download

    import lockstep

    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        unpack_part(folder)
        model = timm.create_model("resnet18", num_classes=10)
        lockstep.export(model, torch.zeros(2, 3, SIDE, SIDE), folder / "resnet18.pt2")
        print("\nfine-tuned accuracy in percent")
        for seed in range(1, repeats + 1):
            order = write_list(folder, seed)
            ours = in_the_trainer(folder, weights, seed)
            theirs = in_pytorch(folder, order, model.fc.state_dict())
            print(f"order {seed}: trainer {ours:.2f}, PyTorch {theirs:.2f}", flush=True)
