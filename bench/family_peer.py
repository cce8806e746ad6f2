"""PyTorch's side of a contest.

python -m bench.family_peer export|tuned|compiled DEVICE FAMILY FOLDER RANKS STEPS
"""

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
from bench.family_models import FAMILIES, GPU_FAMILIES, Family
from bench.inductor import compile_peer
from bench.workloads import ADAM_LR

EPOCH_STEPS = 4


def convolution_backward_flops(*shapes: object, out_shape: object) -> int:
    """PyTorch's own formula overlooks the groups."""
    gradient, image, weight, transposed, wanted = (shapes[i] for i in (0, 1, 2, 7, 10))
    return conv_flop_count(image, weight, gradient, transposed) * sum(wanted[:2])  # type: ignore[index]


def export(family: Family, folder: Path, ranks: int) -> None:
    """Writes the archive, the samples, and a sample's FLOPs by the textbook's methods."""
    model, fields = family.model(), family.samples(EPOCH_STEPS * ranks * family.batch)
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


class Clock:
    """When steps end. A GPU is not waited for until the last."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.times: list[float] = []
        self.events: list[torch.Event] = []

    def mark(self) -> None:
        self.times.append(time.time())
        if self.on_gpu:
            self.events.append(torch.Event("cuda", enable_timing=True))
            self.events[-1].record()

    def read(self) -> list[float]:
        if not self.on_gpu:
            return self.times
        torch.cuda.synchronize()
        return [self.times[0] + self.events[0].elapsed_time(event) / 1000 for event in self.events]


def train(family: Family, folder: Path, steps: int, device: torch.device, compiled: bool) -> None:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    fields = {}
    for path in sorted(folder.glob("data/*")):
        values = torch.tensor(np.load(path), device=device)
        layout = torch.channels_last if values.dim() == 4 else torch.contiguous_format
        fields[path.stem.removesuffix("_train")] = values.contiguous(memory_format=layout)
    model = torch.nn.parallel.DistributedDataParallel(
        family.model().to(device, memory_format=torch.channels_last),
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
    )
    optimizer = torch.optim.AdamW(model.parameters(), ADAM_LR, weight_decay=0, fused=True)
    forward = compile_peer(model, device.type) if compiled else model
    clock, losses = Clock(device), torch.zeros(steps, device=device)
    for step in range(steps):
        first = (step % EPOCH_STEPS * ranks + rank) * family.batch
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = forward(**{name: values[first : first + family.batch] for name, values in fields.items()})[
                "loss"
            ]
        losses[step] = loss.detach() / ranks
        loss.backward()
        optimizer.step()
        clock.mark()
    dist.all_reduce(losses)
    if rank == 0:
        lines = [{"time": end, "loss": mean} for end, mean in zip(clock.read(), losses.tolist(), strict=True)]
        (folder / "run" / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit


def main(action: str, device: str, name: str, folder: str, ranks: str, steps: str) -> None:
    family = (FAMILIES | GPU_FAMILIES)[name]
    torch.manual_seed(0)
    if action == "export":
        export(family, Path(folder), int(ranks))
    else:
        place = (
            torch.device("cuda", int(os.environ["LOCAL_RANK"])) if device == "cuda" else torch.device("cpu")
        )
        train(family, Path(folder), int(steps), place, action == "compiled")


if __name__ == "__main__":
    main(*sys.argv[1:])
