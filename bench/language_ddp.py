"""The transformer preset in PyTorch, under torchrun and tuned like the other peers."""

import collections
import json
import math
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from bench.inductor import compile_peer

BATCH = 32
LENGTH = 32


class Transformer(nn.Module):
    def __init__(self, ids: int, width: int = 128, hidden: int = 128, dropout: float = 0.2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ids, width)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        self.dropout = nn.Dropout(dropout)
        layers = [nn.TransformerEncoderLayer(width, 2, hidden, dropout, batch_first=True) for _ in range(2)]
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(layers)})
        self.decoder = nn.Linear(width, ids)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embedding(ids)
        length, width = x.shape[1:]
        angles = torch.arange(length).unsqueeze(1) * 1e-4 ** (torch.arange(0, width, 2).to(x.dtype) / width)
        x = self.dropout(x * math.sqrt(width) + torch.stack([angles.sin(), angles.cos()], 2).flatten(1))
        future = nn.Transformer.generate_square_subsequent_mask(length, dtype=x.dtype)
        for layer in self.encoder["layers"]:
            x = layer(x, future, is_causal=True)
        return self.decoder(x)


def words_in(path: Path) -> list[str]:
    lines = (line.split() for line in path.read_text().splitlines())
    return [word for line in lines if line for word in (*line, "<eos>")]


def vocabulary_of(words: list[str]) -> dict[str, int]:
    counts = collections.Counter(words)
    ranked = ["<unk>", "<eos>", "<mask>", *sorted(counts, key=lambda word: (-counts[word], word.encode()))]
    return {word: number for number, word in enumerate(dict.fromkeys(ranked))}


def windows_of(words: list[str], vocabulary: dict[str, int]) -> torch.Tensor:
    """[windows, LENGTH + 1]. Fewer than LENGTH words at the end are left out."""
    return torch.tensor([vocabulary.get(word, 0) for word in words]).unfold(0, LENGTH + 1, LENGTH)


def mean_loss(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def main(datadir: Path, result: Path, epochs: int, seed: int, compiled: bool) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    words = words_in(datadir / "wiki.valid.tokens")
    vocabulary = vocabulary_of(words)
    training, held_out = (
        windows_of(text, vocabulary) for text in (words, words_in(datadir / "wiki.test.tokens"))
    )
    torch.manual_seed(seed + 1000 * rank)
    plain = Transformer(len(vocabulary))
    model = DistributedDataParallel(plain, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.002, fused=True)
    loss_of = compile_peer(mean_loss) if compiled else mean_loss

    times = []
    for epoch in range(epochs):
        order = torch.randperm(len(training), generator=torch.Generator().manual_seed(1000 * seed + epoch))
        for ids in order.split(BATCH * ranks):
            own = training[ids.tensor_split(ranks)[rank]]
            optimizer.zero_grad()
            # A short batch would be compiled anew, on the clock.
            (loss_of if len(own) == BATCH else mean_loss)(model, own).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            times.append(time.time())

    plain.eval()
    with torch.no_grad():
        total = sum(mean_loss(plain, part) * len(part) for part in held_out[rank::ranks].split(BATCH))
    dist.all_reduce(total)
    if rank == 0:
        result.write_text(json.dumps({"perplexity": math.exp(total / len(held_out)), "times": times}))
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5] == "compiled")
