"""Finds the pixels of ellipses and rectangles, and keeps the weights with the best IoU."""

import random

import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision import tv_tensors
from torchvision.transforms import v2

import lockstep

SIDE, CLASSES = 32, 3


class Shapes(torch.utils.data.Dataset):
    def __init__(self, numbers: range, transform: v2.Transform) -> None:
        self.numbers, self.transform = numbers, transform

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        scene = random.Random(self.numbers[index])
        image, mask = Image.new("RGB", (SIDE, SIDE), "grey"), Image.new("L", (SIDE, SIDE))
        for label, (shape, colour) in enumerate([("ellipse", "orange"), ("rectangle", "teal")], start=1):
            x, y = scene.randrange(20), scene.randrange(20)
            getattr(ImageDraw.Draw(image), shape)((x, y, x + 12, y + 10), fill=colour)
            getattr(ImageDraw.Draw(mask), shape)((x, y, x + 12, y + 10), fill=label)
        pixels, labels = self.transform(v2.functional.to_image(image), tv_tensors.Mask(mask))
        return pixels / 255 + 0.2 * torch.randn(3, SIDE, SIDE), labels[0].long()


def iou(logits: torch.Tensor, masks: torch.Tensor) -> dict[str, float]:
    found = logits.argmax(1)
    each = [((found == c) & (masks == c)).sum() / ((found == c) | (masks == c)).sum() for c in range(CLASSES)]
    return {"iou": torch.stack(each).mean().item()}


model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU(),
    nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(),
    nn.Conv2d(16, CLASSES, 1),
)  # fmt: skip
train = Shapes(range(512), v2.Compose([v2.RandomCrop(SIDE, padding=2), v2.RandomHorizontalFlip()]))
test = Shapes(range(512, 640), v2.Identity())

run = lockstep.fit(
    model,
    train,
    test,
    metrics=iou,
    best_checkpoint_eval_metric="iou",
    nproc=2,
    optimizer="adam",
    lr=0.01,
    global_batch_size=16,
    epochs=3,
)
model.load_state_dict(run.weights("best"))
print("iou", max(line["iou"] for line in run.history if line["event"] == "eval"))
