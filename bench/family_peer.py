"""PyTorch's side of the families: python -m bench.family_peer export|tuned|compiled FAMILY FOLDER [STEPS]."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

import lockstep
from bench.family_models import FAMILIES, Family
from bench.inductor import compile_peer
from bench.workloads import ADAM_LR

BATCHES = 8


def convolution_backward_flops(*shapes: object, out_shape: object) -> int:
    """PyTorch's own formula overlooks the groups."""
    gradient, image, weight, transposed, wanted = (shapes[i] for i in (0, 1, 2, 7, 10))
    return conv_flop_count(image, weight, gradient, transposed) * sum(wanted[:2])  # type: ignore[index]


def export(family: Family, folder: Path) -> None:
    """Writes the archive, the samples, and a sample's FLOPs by the textbook's methods."""
    model, fields = family.model(), family.samples(BATCHES * family.batch)
    (folder / "data").mkdir()
    for name, values in fields.items():
        np.save(folder / "data" / f"{name}_train.npy", values.numpy())
    example = {name: values[:2] for name, values in fields.items()}
    lockstep.export(model, example, folder / "model.pt2")
    formulas = {torch.ops.aten.convolution_backward: convolution_backward_flops}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model(**example)["loss"].backward()
    about = {"title": family.title, "batch": family.batch, "flops": counter.get_total_flops() / 2}
    (folder / "about.json").write_text(json.dumps(about))


def train(family: Family, folder: Path, steps: int, compiled: bool) -> None:
    dist.init_process_group("gloo")
    fields = {path.stem.removesuffix("_train"): torch.tensor(np.load(path)) for path in folder.glob("data/*")}
    for name, values in fields.items():
        fields[name] = values.contiguous(memory_format=torch.channels_last) if values.dim() == 4 else values
    model = torch.nn.parallel.DistributedDataParallel(
        family.model().to(memory_format=torch.channels_last),
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
    )
    optimizer = torch.optim.AdamW(model.parameters(), ADAM_LR, fused=True)
    forward = compile_peer(model) if compiled else model
    for step in range(1, steps + 1):
        first = (step + dist.get_rank()) % BATCHES * family.batch
        optimizer.zero_grad()
        batch = {name: values[first : first + family.batch] for name, values in sorted(fields.items())}
        forward(**batch)["loss"].backward()
        optimizer.step()
        if dist.get_rank() == 0:
            with (folder / "run" / "metrics.jsonl").open("a") as metrics:
                print(json.dumps({"step": step, "time": time.time()}), file=metrics)
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit


if __name__ == "__main__":
    side, name, folder = sys.argv[1:4]
    torch.manual_seed(0)
    if side == "export":
        export(FAMILIES[name], Path(folder))
    else:
        train(FAMILIES[name], Path(folder), int(sys.argv[4]), side == "compiled")
