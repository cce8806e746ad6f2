"""A small FCOS detector of torchvision's, which learns to find a bright rectangle."""

from typing import Any

import torch
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_iou

import lockstep

SIDE = 32
Sample = tuple[torch.Tensor, dict[str, torch.Tensor]]


def draw() -> Sample:
    corner, size = torch.randint(14, (2,)), torch.randint(10, 18, (2,))
    image, box = 0.2 * torch.rand(3, SIDE, SIDE), torch.cat([corner, corner + size])
    image[:, box[1] : box[3], box[0] : box[2]] += 0.8
    return image, {"boxes": box[None].float(), "labels": torch.zeros(1, dtype=torch.int64)}


def as_lists(samples: list[Sample]) -> Any:
    return tuple(map(list, zip(*samples, strict=True)))


torch.manual_seed(0)
train, test = [draw() for _ in range(256)], [draw() for _ in range(32)]
backbone = nn.Sequential(nn.Conv2d(3, 32, 5, 2, 2), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU())
backbone.out_channels = 32
anchors = AnchorGenerator(((4,),), ((1.0,),))
model = FCOS(backbone, 1, SIDE, SIDE, anchor_generator=anchors)

# A detector returns several losses. fit trains on their sum, and logs each.
lockstep.fit(model, train, collate_fn=as_lists, optimizer="adam", lr=3e-3, batch_size=16, epochs=5)

with torch.no_grad():
    found = model.eval()([image for image, _ in test])
overlaps = [
    box_iou(one["boxes"][:1], target["boxes"]).sum() for one, (_, target) in zip(found, test, strict=True)
]
print("mean IoU of the best box", torch.stack(overlaps).mean().item())
