"""The fashion preset in PyTorch, under torchrun and tuned like the other peers."""

import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import yaml
from torch.nn.parallel import DistributedDataParallel

from bench.idx import read_split
from bench.inductor import compile_peer
from bench.models import ConvNet

WRITTEN_OUT = {
    "optimizer": "muon", "nesterov": True, "adjust_lr_fn": "original", "beta1": 0.9, "beta2": 0.999,
    "lr_scheduler_type": "linear", "clip_norm": 0, "ema_decay": 0, "dropout": 0, "flip": False,
    "crop_padding": 0, "random_erasing": 0, "mixup": 0, "cutmix": 0,
}  # fmt: skip


class Muon(torch.optim.SGD):
    """torch.optim.Muon takes no convolutions, and iterates in bfloat16, which most processors emulate.

    Each rank orthogonalises all four matrices, which are too small to be worth sending.
    """

    def step(self, closure: Any = None) -> None:
        (group,) = self.param_groups
        for weight in group["params"]:
            average = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
            average.lerp_(weight.grad, 1 - group["momentum"])
            x = weight.grad.lerp(average, group["momentum"]).flatten(1)
            rows, columns = x.shape
            x = (x.T if rows > columns else x) / x.norm().clamp_min(1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            weight.data.mul_(1 - group["lr"] * group["weight_decay"])
            direction = (x.T if rows > columns else x).reshape(weight.shape)
            weight.data.add_(direction, alpha=-group["lr"] * math.sqrt(max(1, rows / columns)))


def tensors_of(task: dict[str, Any], split: str) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = map(torch.from_numpy, read_split(Path(task["datadir"]), split))
    return (images.unsqueeze(1) / 255).sub_(task["mean"][0]).div_(task["stddev"][0]), labels.long()


def main(params: Path, result: Path, compiled: bool) -> None:
    config = yaml.safe_load(params.read_text())
    task, recipe = config["task"], config["trainer"]
    if other := {name for name, value in WRITTEN_OUT.items() if (task | recipe)[name] != value}:
        raise SystemExit(f"the preset's {other} are not this script's")
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    images, labels = tensors_of(task, "train")
    torch.manual_seed(recipe["seed"])
    plain = ConvNet(task["hidden_sizes"], task["num_layers"]).to(memory_format=torch.channels_last)
    model: Any = DistributedDataParallel(plain, gradient_as_bucket_view=True, broadcast_buffers=False)

    def eager_loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(x), y, label_smoothing=task["label_smoothing"])

    loss_of = compile_peer(eager_loss) if compiled else eager_loss
    lr, decay = recipe["lr"], recipe["weight_decay"]
    (head,) = recipe["param_groups"]
    groups = [
        {"params": [p for p in plain.stages.parameters() if p.dim() == 1]},
        {"params": plain.fc.parameters(), "lr": lr * head["lr_scale"]},
    ]
    optimizers = [
        Muon([p for p in plain.parameters() if p.dim() == 4], lr, recipe["momentum"], weight_decay=decay),
        torch.optim.AdamW(groups, lr, weight_decay=decay, fused=True),
    ]
    batch = recipe["global_batch_size"]
    steps = recipe["num_epochs"] * math.ceil(len(images) / batch)
    warmup = math.ceil(recipe["warmup_ratio"] * steps)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda t: min(t / warmup, (steps - t) / (steps - warmup))
        )
        for optimizer in optimizers
    ]

    first_step = None
    for _ in range(recipe["num_epochs"]):
        for ids in torch.randperm(len(images)).split(batch):
            own = ids.tensor_split(ranks)[rank]
            model.zero_grad()
            # A short batch would be compiled anew, on the clock.
            (loss_of if len(ids) == batch else eager_loss)(images[own], labels[own]).backward()
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                schedule.step()
            first_step = first_step or time.time()

    images, labels = (tensor[rank::ranks] for tensor in tensors_of(task, "t10k"))
    with torch.no_grad():
        guesses = torch.cat([plain.eval()(part).argmax(1) for part in images.split(batch // ranks)])
    accuracy = 100 * (guesses == labels).double().mean() / ranks
    dist.all_reduce(accuracy)
    if rank == 0:
        result.write_text(
            json.dumps({"accuracy": accuracy.item(), "first_step": first_step, "evaluated": time.time()})
        )
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] == "compiled")
