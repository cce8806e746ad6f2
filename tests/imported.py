"""Small models of the kinds that users bring to a GPU, exported on the CPU, with data for them."""

import functools

import numpy as np
import torch
import torchvision
from torch import nn

import lockstep
from harness import Run, write_images

IDS, LENGTH = 203, 16


def resnet(_):
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 10)


def vit(dropout):
    model = torchvision.models.VisionTransformer(32, 8, 2, 2, 64, 128, dropout, dropout, 10)
    nn.init.normal_(model.heads.head.weight, std=0.1)  # zeros would hide all other gradients
    return model


def gpt2(dropout, vocabulary=IDS):
    import transformers

    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=vocabulary, n_embd=64, n_layer=2, n_head=2, use_cache=False, **rates
        )
    )


def rotary(dropout, vocabulary=IDS):
    import transformers

    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2)
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=vocabulary, attention_dropout=dropout, use_cache=False, **sizes)
    )


class Lstm(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed, self.head = nn.Embedding(IDS, 16), nn.Linear(32, IDS)
        self.lstm = nn.LSTM(16, 32, 2, batch_first=True, dropout=dropout)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


class Masked(nn.Module):
    """Assignments through a mask: of a literal, of a learned vector, and of a tensor of one element."""

    def __init__(self, _):
        super().__init__()
        self.embed, self.head = nn.Embedding(IDS, 16), nn.Linear(16, IDS)
        self.blank = nn.Parameter(torch.randn(16))

    def forward(self, ids):
        x = self.embed(ids) * 2
        x[x < -1] = 0
        x[ids % 5 == 0] = self.blank
        return self.head(x.masked_fill(x > 1, torch.tensor(1.0)))


IMAGE_MODELS = {"resnet": resnet, "vit": vit}
MODELS = IMAGE_MODELS | {"gpt2": gpt2, "rotary": rotary, "lstm": Lstm, "masked": Masked}


class Imports:
    """Each model is exported once. An epoch is five full batches and a short one."""

    def __init__(self, folder):
        self.folder, self.runs = folder, 0
        self.archive = functools.cache(self.export)
        write_images(folder / "images", (32, 32, 3), train=88, test=20)
        (folder / "text").mkdir()
        for split, windows in (("train", 88), ("val", 20)):
            ids = np.random.default_rng(windows).integers(IDS, size=windows * LENGTH + 1, dtype=np.uint16)
            np.save(folder / f"text/{split}.npy", ids)

    def export(self, name, dropout, **options):
        torch.manual_seed(0)
        path = self.folder / f"{name}-{dropout}-{len(options)}.pt2"
        example = torch.randn(2, 3, 32, 32) if name in IMAGE_MODELS else torch.randint(IDS, (2, LENGTH))
        lockstep.export(MODELS[name](dropout, **options), example, path)
        return path

    def run(self, name, dropout=0.1, vocabulary=None, **changes):
        self.runs += 1
        sizes = {"vocabulary": vocabulary} if vocabulary else {}
        options = dict(
            model=self.archive(name, dropout, **sizes), global_batch_size=16, epochs=2, lr=0.01, log_steps=1
        )
        if name in IMAGE_MODELS:
            options |= dict(datadir=self.folder / "images")
        else:
            options |= dict(datadir=self.folder / "text", task="transformer")
        return Run(self.folder / f"run{self.runs}", **options | changes)
