"""Fine-tunes a pretrained timm model on FOLDER/train and FOLDER/test, which have a folder for each class.

Usage: python image_classification.py FOLDER
"""

import sys
from pathlib import Path

import timm
import torch
from torchvision import datasets, transforms

import lockstep

folder = Path(sys.argv[1])
to_tensor = [
    transforms.ToTensor(),
    transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
]
augment = [transforms.RandomResizedCrop(64, scale=(0.6, 1)), transforms.RandomHorizontalFlip()]
train = datasets.ImageFolder(folder / "train", transforms.Compose([*augment, *to_tensor]))
test = datasets.ImageFolder(folder / "test", transforms.Compose([transforms.Resize((64, 64)), *to_tensor]))
torch.manual_seed(0)  # for the new head
model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(train.classes))

run = lockstep.fit(
    model,
    train,
    test,
    nproc=2,
    optimizer="adamw",
    lr=1e-3,
    lr_scheduler_type="cosine",
    global_batch_size=32,
    epochs=6,
)
print("accuracy", run.metrics["accuracy"])
