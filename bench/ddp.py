"""The peer: PyTorch DDP under torchrun, as usually written, hand-tuned, or hand-tuned and compiled.

For arrays there are two more: vmap, and independent, where each process trains a model of its own.
"""

import argparse
import itertools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from bench import models
from bench.idx import read_split
from bench.inductor import compile_peer
from bench.stacked import Stacked
from bench.workloads import ADAM_LR, HIDDEN_SIZES, LR, MEAN, MOMENTUM, STDDEV, WORKLOADS, Workload

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]


class PillowImages(Dataset):
    """What torchvision's MNIST and CIFAR classes do for each sample."""

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        from PIL import Image
        from torchvision import transforms

        self.images, self.labels = images, labels
        self.transform = transforms.Compose(
            [Image.fromarray, transforms.ToTensor(), transforms.Normalize(MEAN, STDDEV)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.images[index]), int(self.labels[index])


def loader_batches(work: Workload, images: np.ndarray, labels: np.ndarray, device: torch.device) -> Batches:
    dataset = PillowImages(images, labels)
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, work.batch, sampler=sampler, num_workers=1, drop_last=True)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for x, y in loader:
            yield x.to(device), y.to(device)


def preloaded_batches(
    work: Workload, images: np.ndarray, labels: np.ndarray, device: torch.device
) -> Batches:
    x = torch.from_numpy(images).to(device).view(-1, work.size, work.size, work.channels)
    x = x.float().div_(255).sub_(MEAN).div_(STDDEV)
    y = torch.from_numpy(labels).to(device).long()
    ranks = dist.get_world_size()
    for epoch in itertools.count():
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(epoch)).to(device)
        whole = order[: len(y) - len(y) % (work.batch * ranks)].view(-1, ranks, work.batch)
        for ids in whole[:, dist.get_rank()]:
            yield x.index_select(0, ids % len(x)).permute(0, 3, 1, 2), y[ids]


def make_model(work: Workload) -> torch.nn.Module:
    if work.model == "mlp":
        return models.Mlp([work.size**2, *HIDDEN_SIZES, work.classes])
    return (
        models.MnistNetwork() if work.model == "mnist" else models.resnet(work.model, work.stem, work.classes)
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("device", "workload", "variant"):
        parser.add_argument(name)
    parser.add_argument("datadir", type=Path)
    parser.add_argument("metrics", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("--save_steps", type=int, help="save this often, log every step, and resume")
    parser.add_argument("--members", type=int, default=1)
    args = parser.parse_args()
    independent = args.variant == "independent"
    work = WORKLOADS[args.device][args.workload]
    tuned = args.variant != "usual"

    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = tuned
    # A restart must not find the addresses that the dead workers left in the launcher's store.
    store, rank, ranks = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group(
        "nccl" if args.device == "cuda" and not independent else "gloo",
        store=store,
        rank=rank,
        world_size=ranks,
    )

    layout = torch.channels_last if tuned else torch.contiguous_format
    if args.variant == "vmap":  # which refuses channels last
        model = Stacked([make_model(work).to(device) for _ in range(args.members)])
    else:
        model = make_model(work).to(device, memory_format=layout)
    model = models.WithLoss(model)
    if not independent:
        model = DistributedDataParallel(model, gradient_as_bucket_view=tuned, broadcast_buffers=not tuned)
    if work.adam:
        optimizer = torch.optim.Adam(model.parameters(), ADAM_LR, fused=tuned or None)
    else:
        optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM, fused=tuned or None)
    if args.variant == "compiled":
        model = compile_peer(model, args.device)  # type: ignore[assignment]

    saved = args.metrics.with_name("checkpoint.pt")
    args.metrics.with_name(f"pid-{rank}").write_text(str(os.getpid()))
    done = 0
    if saved.exists():
        done, *states = torch.load(saved)
        for part, state in zip((model, optimizer), states, strict=True):
            part.load_state_dict(state)

    batches = (preloaded_batches if tuned else loader_batches)(
        work, *read_split(args.datadir, "train"), device
    )
    for step, (x, y) in enumerate(itertools.islice(batches, args.steps - done), start=done + 1):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=work.bfloat16):
            loss = model(x, y if args.members == 1 else y.repeat(args.members))
        loss.backward()
        optimizer.step()
        if independent and step in (work.warmup, args.steps):
            loss.item()
            dist.barrier()
        if rank == 0 and args.save_steps and step % args.save_steps == 0:
            torch.save([step, model.state_dict(), optimizer.state_dict()], saved.with_suffix(".new"))
            saved.with_suffix(".new").replace(saved)
        if rank == 0 and (step % work.warmup == 0 or step == args.steps or args.save_steps):
            with args.metrics.open("a") as metrics:
                print(json.dumps({"step": step, "loss": loss.item(), "time": time.time()}), file=metrics)
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit


if __name__ == "__main__":
    main()
