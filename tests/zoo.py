"""Small models with the features that an import or a fusion could get wrong."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Convolutional(nn.Module):
    """view() on channels-last tensors, three kinds of constant, a frozen layer, and a baked-in device."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.up, self.groups = nn.ConvTranspose2d(4, 4, 2, 2), nn.GroupNorm(2, 4)
        self.frozen = nn.Conv2d(4, 4, 3, groups=2).requires_grad_(False)
        self.line, self.drop, self.head = nn.Conv1d(4, 3, 3), nn.Dropout(dropout), nn.Linear(69, 10)
        self.register_buffer("order", torch.randperm(69))
        self.register_buffer("gain", torch.rand(69), persistent=False)

    def forward(self, x):
        x = F.relu(self.norm(self.conv(x)), inplace=True)
        x = F.avg_pool2d(self.frozen(self.groups(self.up(x))), 2)
        x = self.line(x.view(x.size(0), 4, -1)).view(x.size(0), -1)
        x = x[:, self.order] * self.gain + torch.arange(69, device=x.device) / 64 + torch.tensor(0.25)
        return self.head(self.drop(x))


class Transformer(nn.Module):
    """Two inputs, a padding token, tied weights, attention with a mask, and two outputs."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8, padding_idx=0)
        self.position = nn.Parameter(torch.randn(5, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, padding):
        x = self.layer(self.embed(tokens) + self.position, src_key_padding_mask=padding)
        return self.head(x.mean(1)), x


class Stateful(nn.Module):
    """An LSTM, writes into a new tensor and into its input, and a region without gradients."""

    def __init__(self):
        super().__init__()
        self.lstm, self.side, self.head = nn.LSTM(3, 4, batch_first=True), nn.Linear(3, 2), nn.Linear(6, 2)

    def forward(self, x):
        x -= 0.5
        joined = torch.zeros(x.size(0), 6, dtype=x.dtype)
        joined[:, :4] = self.lstm(x)[0][:, -1]
        joined[:, 4:] += self.side(x[:, 0])
        with torch.no_grad():
            scale = joined.abs().mean(1, keepdim=True) + 1
        return self.head(joined / scale)


def write_arrays(folder, **tensors):
    folder.mkdir(exist_ok=True)
    for split in ("train", "val"):
        for name, tensor in tensors.items():
            np.save(folder / f"{name}_{split}.npy", tensor.numpy())
    return folder


def text_data(count=45):
    padding = torch.arange(5) >= torch.randint(2, 6, (count, 1))
    return dict(tokens=torch.randint(10, (count, 5)), padding=padding, labels=torch.randint(10, (count,)))


def series_data(count=45):
    return dict(x=torch.randn(count, 5, 3).double(), y=torch.randn(count, 2).double())
