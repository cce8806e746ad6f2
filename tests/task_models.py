"""The tasks' models in PyTorch. Each has step(batch, optimize), which gives optimize() a step's losses."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from bench import language_ddp
from bench.models import Mlp


def real(tensor, model):
    return tensor.to(next(model.parameters()).dtype)


def pixels(images, model):
    return (real(images, model) / 255 - 0.5).div(0.5).movedim(-1, 1)


class OneLoss(nn.Module):
    def step(self, batch, optimize):
        optimize(self, self.loss(*batch))


class TokenLoss(OneLoss):
    def loss(self, ids, targets):
        return F.cross_entropy(self(ids).flatten(0, 1), targets.flatten())


class Transformer(language_ddp.Transformer, TokenLoss):
    pass


class Bert(TokenLoss):
    def __init__(self, ids, length, width, hidden):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(ids, width), nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(width, 2, hidden, 0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.decoder = nn.Linear(width, ids)

    def forward(self, ids):
        return self.decoder(self.encoder(self.embedding(ids) + self.positions.weight))


class Gan(nn.Module):
    """For grey images of 16x16."""

    def __init__(self, latent, width):
        super().__init__()
        generator = [
            nn.ConvTranspose2d(latent, 2 * width, 4, bias=False), nn.BatchNorm2d(2 * width), nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(),
            nn.ConvTranspose2d(width, 1, 4, 2, 1, bias=False), nn.Tanh(),
        ]  # fmt: skip
        discriminator = [
            nn.Conv2d(1, width, 4, 2, 1, bias=False), nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False), nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2),
            nn.Conv2d(2 * width, 1, 4, bias=False),
        ]  # fmt: skip
        self.generator = nn.ModuleDict({"main": nn.Sequential(*generator)})
        self.discriminator = nn.ModuleDict({"main": nn.Sequential(*discriminator)})

    def judged(self, images, real):
        logits = self.discriminator.main(images)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, real))

    def step(self, batch, optimize):
        fakes = self.generator.main(real(batch[0], self))
        optimize(self.discriminator, self.judged(pixels(batch[1], self), 1) + self.judged(fakes.detach(), 0))
        statistics = [buffer.clone() for buffer in self.discriminator.buffers()]
        optimize(self.generator, self.judged(fakes, 1))
        for buffer, before in zip(self.discriminator.buffers(), statistics, strict=True):
            buffer.copy_(before)


class Dense(nn.Module):
    """fc1, bn1, fc2, bn2... over the last dimension."""

    def __init__(self, *widths, last=None):
        super().__init__()
        for number, (before, after) in enumerate(itertools.pairwise(widths), start=1):
            self.add_module(f"fc{number}", nn.Linear(before, after))
            self.add_module(f"bn{number}", nn.BatchNorm1d(after))
        if last:
            self.add_module(f"fc{len(widths)}", nn.Linear(widths[-1], last))

    def layer(self, number, x):
        rows = getattr(self, f"fc{number}")(x.flatten(0, -2))
        return getattr(self, f"bn{number}")(rows).unflatten(0, x.shape[:-1])

    def layers(self, numbers, x):
        for number in numbers:
            x = self.layer(number, x).relu()
        return x


class Transform(Dense):
    def __init__(self, side):
        super().__init__(side, 64, 128, 1024, 512, 256, last=side * side)

    def forward(self, x):
        change = self.fc6(self.layers((4, 5), self.layers((1, 2, 3), x).amax(1)))
        return change.view(-1, x.shape[2], x.shape[2]) + torch.eye(x.shape[2])


class Trunk(Dense):
    def __init__(self):
        super().__init__(3, 64, 128, 1024)
        self.stn, self.fstn = Transform(3), Transform(64)

    def forward(self, points):
        local = self.layers([1], points @ self.stn(points))
        matrix = self.fstn(local)
        local = local @ matrix
        penalty = torch.linalg.matrix_norm(matrix @ matrix.mT - torch.eye(64)).mean()
        return local, self.layer(3, self.layers([2], local)).amax(1), 0.001 * penalty


class PointNetClassifier(Dense, OneLoss):
    def __init__(self, classes):
        super().__init__(1024, 512, 256, last=classes)
        self.feat = Trunk()

    def loss(self, points, labels):
        _, shape, penalty = self.feat(real(points, self))
        return F.cross_entropy(self.fc3(self.layers((1, 2), shape)), labels) + penalty


class PointNetSegmenter(Dense, OneLoss):
    def __init__(self, parts):
        super().__init__(1088, 512, 256, 128, last=parts)
        self.feat = Trunk()

    def forward(self, points):
        local, shape, penalty = self.feat(real(points, self))
        both = torch.cat([shape.unsqueeze(1).expand(-1, points.shape[1], -1), local], 2)
        return self.fc4(self.layers((1, 2, 3), both)), penalty

    def loss(self, points, labels, _ranges):
        logits, penalty = self(points)
        return F.cross_entropy(logits.mT, labels) + penalty


class Crf(nn.Module):
    """By enumerating every path."""

    def __init__(self, tags):
        super().__init__()
        self.transitions = nn.Parameter(torch.randn(tags, tags))
        self.start, self.end = nn.Parameter(torch.randn(tags)), nn.Parameter(torch.randn(tags))

    def scores(self, emissions):
        paths = torch.tensor(list(itertools.product(range(len(self.start)), repeat=len(emissions))))
        scores = emissions.T.gather(0, paths).sum(1) + self.transitions[paths[:, :-1], paths[:, 1:]].sum(1)
        return paths, scores + self.start[paths[:, 0]] + self.end[paths[:, -1]]

    def loss(self, emissions, tags):
        paths, scores = self.scores(emissions)
        return scores.logsumexp(0) - scores[(paths == tags).all(1)].sum()

    def decode(self, emissions):
        paths, scores = self.scores(emissions)
        return paths[scores.argmax()]


class Tagger(OneLoss):
    """A sentence at a time, so it never sees padding."""

    def __init__(self, vocabularies, heads, width, crf):
        super().__init__()
        widths = [width, *[width // 4] * 3]
        tables = zip(vocabularies.items(), widths, strict=True)
        self.embeddings = nn.ModuleDict(
            {name: nn.Embedding(ids, size) for (name, ids), size in tables}.items()
        )
        self.norm, self.projection = nn.LayerNorm(sum(widths)), nn.Linear(sum(widths), width)
        self.lstms = nn.ModuleList(nn.LSTM(width, width // 2, bidirectional=True) for _ in range(2))
        self.heads = nn.ModuleDict((name, nn.Linear(width, tags)) for name, tags in heads.items())
        self.crfs = nn.ModuleDict((name, Crf(tags)) for name, tags in heads.items() if crf)

    def sentences(self, features, tags):
        """Each head's name, emissions and tags, for each sentence."""
        for words, wanted in zip(features, tags, strict=True):
            words, wanted = words[wanted[:, 0] != -1], wanted[wanted[:, 0] != -1]
            x = torch.cat([table(words[:, i]) for i, table in enumerate(self.embeddings.values())], 1)
            x = self.projection(self.norm(x))
            for lstm in self.lstms:
                x = x + lstm(x)[0]
            yield from ((name, head(x), wanted[:, i]) for i, (name, head) in enumerate(self.heads.items()))

    def loss(self, features, tags):
        total = sum(
            self.crfs[name].loss(emissions, wanted)
            if self.crfs
            else F.cross_entropy(emissions, wanted, reduction="sum")
            for name, emissions, wanted in self.sentences(features, tags)
        )
        return total / (tags[:, :, 0] != -1).sum()


def conv_norm(before, after, frames=1, side=1, stride=1, dilation=1):
    padding = (frames // 2 * dilation, side // 2, side // 2)
    conv = nn.Conv3d(
        before, after, (frames, side, side), (1, stride, stride), padding, (dilation, 1, 1), bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm3d(after))


def halved(x):
    return F.max_pool3d(x, (1, 3, 3), (1, 2, 2), (0, 1, 1))


class Stem(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.spatial, self.temporal = conv_norm(3, width, side=7, stride=2), conv_norm(width, width, frames=3)

    def forward(self, x):
        return halved(self.temporal(self.spatial(x).relu()).relu())


class Bottleneck(nn.Module):
    def __init__(self, width, frames, dilation):
        super().__init__()
        self.reduce = conv_norm(width, width // 4, frames, dilation=dilation)
        self.spatial, self.expand = conv_norm(width // 4, width // 4, side=3), conv_norm(width // 4, width)

    def forward(self, x):
        return (x + self.expand(self.spatial(self.reduce(x).relu()).relu())).relu()


class Block(nn.Module):
    def __init__(self, width, dilation, lower_inputs):
        super().__init__()
        self.connections = nn.Parameter(torch.randn(2))
        self.adapters = nn.ModuleDict({name: conv_norm(width // 2, width) for name in lower_inputs})
        self.layers = nn.Sequential(Bottleneck(width, 3, dilation), Bottleneck(width, 1, 1))

    def forward(self, inputs):
        matched = [
            self.adapters[name](halved(x)) if name in self.adapters else x for name, x in inputs.items()
        ]
        return self.layers(
            sum(weight * x for weight, x in zip(self.connections.sigmoid(), matched, strict=True))
        )


class AssembleNet(OneLoss):
    BLOCKS = ("1:rgb+motion:2", "2:1+motion")

    def __init__(self, width, classes):
        super().__init__()
        self.rgb, self.motion = Stem(width), Stem(width)
        self.blocks = nn.ModuleDict({"1": Block(width, 2, []), "2": Block(2 * width, 1, ["1", "motion"])})
        self.fc = nn.Linear(2 * width, classes)

    def loss(self, clips, labels):
        x = pixels(clips, self)
        motion = self.motion(F.pad(x[:, :, 1:] - x[:, :, :-1], (0, 0, 0, 0, 0, 1)))
        first = self.blocks["1"]({"rgb": self.rgb(x), "motion": motion})
        return F.cross_entropy(
            self.fc(self.blocks["2"]({"1": first, "motion": motion}).mean((2, 3, 4))), labels
        )


class Multitask(Mlp, OneLoss):
    def __init__(self, widths, classes, weights):
        super().__init__(widths)
        self.heads = nn.ModuleDict((name, nn.Linear(widths[-1], count)) for name, count in classes.items())
        self.weights = weights

    def logits(self, images, task):
        return list(self.heads.values())[task](
            self.fc2(self.fc1(pixels(images, self).flatten(1)).relu()).relu()
        )

    def loss(self, *fields):
        parts = zip(fields[::3], fields[1::3], (tasks[0] for tasks in fields[2::3]), strict=True)
        return sum(self.weights[task] * F.cross_entropy(self.logits(x, task), y) for x, y, task in parts)
