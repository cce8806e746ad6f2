"""Models as people write them, with all that an export drops or refuses."""

import collections
import copy
import dataclasses
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from census import SAMPLES, Case, case, classify, loss_by_name, mlp, own_loss, points


def with_forward(forward, **attributes):
    """Returns a module that has an MLP as `net`, these attributes, and this forward."""
    model = type(forward.__name__, (nn.Module,), {"forward": forward, "__module__": "__main__"})()
    for name, value in ({"net": mlp()} | attributes).items():
        setattr(model, name, value)
    return model


def texts(low=1):
    return [torch.randint(low, 10, (2 + 3 * index % 7,)) for index in range(SAMPLES)]


def padded(items):
    ids, labels = zip(*items, strict=True)
    return pad_sequence(ids, batch_first=True), torch.tensor(labels)


def labelled_texts():
    return [(ids, int(ids[0]) % 3) for ids in texts()]


# An export loses these in silence.


@case
def stock_layers():
    return Case(mlp(), points())


@case
def hook_on_a_weight():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient * (torch.arange(8) < 3)[:, None])
    return Case(model, points())


@case
def hook_on_an_activation():
    def forward(self, x):
        hidden = self.net[0](x)
        hidden.register_hook(lambda gradient: -2 * gradient)
        return self.net[1:](hidden)

    return Case(with_forward(forward), points())


@case
def hooks_on_modules():
    model, seen = mlp(), []
    model[0].register_forward_hook(lambda _, __, output: seen.append(len(output)) or 2 * output)
    model[2].register_full_backward_hook(lambda _, inputs, __: (inputs[0] / 2,))
    return Case(model, points(), state=lambda: seen)


@case
def hook_that_the_first_call_installs():
    class Late(nn.Sequential):
        def forward(self, x):
            if not getattr(self, "is_hooked", False):
                self[0].register_forward_hook(lambda _, __, output: 2 * output)
                self.is_hooked = True
            return super().forward(x)

    return Case(Late(*mlp()), points())


@case
def hook_after_accumulation():
    model = mlp()
    model[2].bias.register_post_accumulate_grad_hook(lambda weight: weight.grad.zero_() is None or None)
    return Case(model, points())


@case
def penalty_on_parameters_in_a_list():
    model = mlp()
    pairs = [(weight, weight.detach().clone()) for weight in model.parameters()]

    def loss(logits, y):
        return F.cross_entropy(logits, y) + sum((now - first).square().sum() for now, first in pairs)

    return Case(model, points(), lambda model, batch: loss(model(batch[0]), batch[1]), dict(loss=loss))


@case
def input_to_kwargs():
    def forward(self, x, labels, **kwargs):
        return {"loss": F.cross_entropy(self.net(x * kwargs["gain"]), labels)}

    return Case(
        with_forward(forward), [dict(x=x, gain=torch.rand(1), labels=y) for x, y in points()], loss_by_name
    )


@case
def input_to_an_optional_argument():
    def forward(self, x, noise=None):
        return (self.net(x) - (0 if noise is None else noise)).square().mean()

    return Case(with_forward(forward), [(x, torch.randn(3)) for x, _ in points()], own_loss)


@case
def labels_to_a_margin():
    def forward(self, x, label=None):
        return self.net(x) - (0 if label is None else F.one_hot(label, 3))

    return Case(
        with_forward(forward), points(), lambda model, batch: F.cross_entropy(model(*batch), batch[1])
    )


@case
def counter_in_an_attribute():
    def forward(self, x):
        self.calls += 1
        return self.net(x) * min(1, self.calls / 5)

    model = with_forward(forward, calls=0)
    return Case(model, points(), state=lambda: model.calls)


@case
def counter_in_a_closure():
    calls = 0

    def forward(self, x):
        nonlocal calls
        calls += 1
        return self.net(x) / calls

    return Case(with_forward(forward), points(), state=lambda: calls)


@case
def state_in_containers():
    def forward(self, x):
        self.recent.append(x.mean().item())
        self.totals["rows"] += len(x)
        return self.net(x - sum(self.recent)) * 30 / (30 + self.totals["rows"])

    model = with_forward(forward, recent=collections.deque(maxlen=3), totals=collections.defaultdict(int))
    return Case(model, points(), state=lambda: [list(model.recent), dict(model.totals)])


@case
def generators_of_its_own():
    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.of_torch) * self.of_python.random()
        return self.net(x + noise + self.of_numpy.normal())

    generators = dict(of_torch=torch.Generator().manual_seed(1), of_python=random.Random(2))
    model = with_forward(forward, **generators, of_numpy=np.random.default_rng(3))
    return Case(model, points(), state=lambda: model.of_python.random())


@case
def float64_inputs_of_a_float32_model():
    def forward(self, seconds):
        return self.net((seconds - 1e9).float())

    return Case(with_forward(forward).float(), [(x + 1e9, y) for x, y in points()], tolerance=1e-6)


class CosineLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 3))

    def forward(self, embeddings, labels):
        return F.cross_entropy(F.linear(F.normalize(embeddings), F.normalize(self.centres)), labels)


@case
def loss_with_weights():
    loss = CosineLoss()
    return Case(mlp(), points(), lambda model, batch: loss(model(batch[0]), batch[1]), dict(loss=loss))


@case
def loss_function_with_a_temperature():
    temperature = nn.Parameter(torch.tensor(0.5))

    def loss(output, target):
        return F.cross_entropy(output / temperature, target)

    return Case(
        mlp(),
        points(),
        lambda model, batch: loss(model(batch[0]), batch[1]),
        dict(loss=loss),
        state=lambda: temperature.detach(),
        other_weights=[temperature],
    )


@case
def distribution_among_the_outputs():
    def forward(self, x):
        return self.net(x), torch.distributions.Normal(self.encoder(x), 1)

    def loss(output, target):
        return F.cross_entropy(output[0], target) - output[1].log_prob(torch.ones(())).mean()

    model = with_forward(forward, encoder=nn.Linear(4, 2))
    return Case(model, points(), lambda model, batch: loss(model(batch[0]), batch[1]), dict(loss=loss))


@case
def heads_in_the_first_dimension():
    def forward(self, x):
        return torch.stack([self.net(x), self.net(-x)])

    def loss(output, target):
        return sum(F.cross_entropy(head, target) for head in output)

    return Case(
        with_forward(forward), points(), lambda model, batch: loss(model(batch[0]), batch[1]), dict(loss=loss)
    )


@case
def scripted():
    return Case(torch.jit.script(mlp()), points())


@case
def teacher_in_evaluation_mode():
    def forward(self, x):
        return F.mse_loss(self.net(x), self.teacher(x))

    teacher = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5), nn.BatchNorm1d(3)).eval()
    return Case(with_forward(forward, teacher=teacher), [(x,) for x, _ in points()], own_loss)


# These batches are no flat tensors with one target.


@case
def two_targets():
    def loss(output, targets):
        return F.cross_entropy(output, targets[0]) + F.mse_loss(output, targets[1])

    data = [(x, (y, torch.randn(3))) for x, y in points()]
    return Case(mlp(), data, lambda model, batch: loss(model(batch[0]), batch[1]), dict(loss=loss))


@case
def texts_beside_tensors():
    def forward(self, x, name, labels):
        return {
            "loss": F.cross_entropy(self.net(x) * torch.tensor([len(text) for text in name])[:, None], labels)
        }

    data = [dict(x=x, name="n" * (1 + int(y)), labels=y) for x, y in points()]
    return Case(with_forward(forward), data, loss_by_name)


@case
def nested_features():
    def forward(self, pair):
        return F.cosine_similarity(self.net(pair["left"]["x"]), self.net(pair["right"]["x"])).mean()

    data = [{"left": {"x": x}, "right": {"x": x.flip(0)}} for x, _ in points()]
    return Case(with_forward(forward), data, lambda model, batch: model(batch))


Sample = collections.namedtuple("Sample", "x y")


@case
def named_tuples():
    return Case(with_forward(lambda self, x: self.net(x)), [Sample(x, y) for x, y in points()])


# In these, not every first dimension is the batch.


@case
def bags_with_offsets():
    def forward(self, ids, offsets):
        return self.net(self.bag(ids, offsets))

    def collate(items):
        ids, labels = zip(*items, strict=True)
        return torch.cat(ids), torch.tensor([0, *map(len, ids[:-1])]).cumsum(0), torch.tensor(labels)

    def plain_loss(model, batch):
        return F.cross_entropy(model(*batch[:2]), batch[2])

    return Case(
        with_forward(forward, bag=nn.EmbeddingBag(10, 4)),
        labelled_texts(),
        plain_loss,
        dict(collate_fn=collate),
    )


@case
def stacked_pairs():
    def forward(self, x):
        chosen, rejected = self.net(x).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    def collate(pairs):
        return (torch.stack([pair[side] for side in (0, 1) for pair in pairs]),)

    return Case(with_forward(forward), list(torch.randn(SAMPLES, 2, 4)), own_loss, dict(collate_fn=collate))


@case
def flattened_text():
    def forward(self, ids, labels):
        return F.cross_entropy(self.net(self.embed(ids)), labels)

    def collate(items):
        return torch.cat(items), torch.cat(items) % 3

    model = with_forward(forward, embed=nn.Embedding(10, 4))
    return Case(model, texts(), own_loss, dict(collate_fn=collate), sees_whole_batch=True)


# Tracing would fix a size, or stop where Python reads a value.


@case
def gru_on_varying_lengths():
    def forward(self, ids):
        return self.net(self.gru(self.embed(ids))[0].mean(1))

    model = with_forward(forward, embed=nn.Embedding(10, 5), gru=nn.GRU(5, 4, batch_first=True))
    return Case(model, labelled_texts(), classify, dict(collate_fn=padded))


@case
def lstm_on_packed_sequences():
    def forward(self, ids):
        packed = pack_padded_sequence(
            self.embed(ids), (ids > 0).sum(1), batch_first=True, enforce_sorted=False
        )
        return self.net(self.lstm(packed)[1][0][-1])

    model = with_forward(forward, embed=nn.Embedding(10, 5), lstm=nn.LSTM(5, 4, 2))
    return Case(model, labelled_texts(), classify, dict(collate_fn=padded))


@case
def transformer_with_a_causal_mask():
    def forward(self, ids):
        tokens, mask = self.embed(ids), nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.net(self.transformer(tokens, tokens, tgt_mask=mask)[:, 0])

    transformer = nn.Transformer(4, 2, 1, 1, 8, dropout=0, batch_first=True)
    model = with_forward(forward, embed=nn.Embedding(10, 4), transformer=transformer)
    return Case(model, labelled_texts(), classify, dict(collate_fn=padded))


@case
def distances_and_a_branch_on_data():
    def forward(self, x):
        scores = -torch.cdist(self.net(x), self.prototypes)
        return scores * self.gain if x[0, 0] > 0 else scores

    weights = dict(prototypes=nn.Parameter(torch.randn(3, 3)), gain=nn.Parameter(torch.ones(3)))
    return Case(with_forward(forward, **weights), points())


@case
def unused_experts():
    def forward(self, x):
        return self.experts[int(x.sum().abs()) % 3](x)

    model = with_forward(forward, experts=nn.ModuleList(mlp() for _ in range(4)))
    return Case(model, points(), arguments=dict(optimizer=lambda weights: torch.optim.AdamW(weights, 0.01)))


@case
def lazy_layers():
    return Case(with_forward(lambda self, x: self.net(x), net=LazyHead()), points())


class LazyHead(nn.LazyLinear):
    cls_to_become = None

    def __init__(self):
        super().__init__(3)

    def reset_parameters(self):
        if not self.has_uninitialized_params() and self.in_features > 0:
            nn.init.eye_(self.weight)
            nn.init.zeros_(self.bias)


# In these, forward changes tensors.


@case
def batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=0.3), mlp(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    return Case(with_forward(lambda self, x: self.net(x) + self.net(x.flip(1)), net=model), points())


@case
def cumulative_batch_norm():
    return Case(
        with_forward(lambda self, x: self.net(self.norm(x)), norm=nn.BatchNorm1d(4, momentum=None)), points()
    )


@case
def momentum_teacher():
    def forward(self, x):
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.3)
        return F.mse_loss(self.net(x), self.teacher(x.flip(1)))

    model = with_forward(forward)
    model.teacher = copy.deepcopy(model.net).requires_grad_(False)
    return Case(model, [(x,) for x, _ in points()], own_loss)


@case
def queue_with_a_pointer():
    def forward(self, x):
        keys = self.net(x)
        loss = (keys @ self.queue.clone().T).logsumexp(1).mean()
        first = int(self.pointer)
        self.queue[torch.arange(first, first + len(x)) % 10] = keys.detach()
        self.pointer[0] = (first + len(x)) % 10
        return loss

    buffers = dict(queue=nn.Buffer(torch.randn(10, 3)), pointer=nn.Buffer(torch.zeros(1, dtype=torch.long)))
    return Case(with_forward(forward, **buffers), [(x,) for x, _ in points()], own_loss)


@case
def reassigned_and_growing_buffer():
    def forward(self, x):
        self.seen = torch.cat([self.seen, x.mean(0, keepdim=True)])
        return self.net(x - self.seen.mean(0))

    return Case(with_forward(forward, seen=nn.Buffer(torch.zeros(0, 4))), points())


@case
def embedding_with_max_norm():
    model = nn.Sequential(nn.Embedding(10, 4, max_norm=0.5), mlp())
    return Case(model, [(index % 10, index % 3) for index in range(SAMPLES)])


@case
def carried_hidden_state():
    def forward(self, x):
        self.hidden = self.cell(x.mean(0), None if self.hidden is None else self.hidden.detach())
        return self.net(x + self.hidden)

    model = with_forward(forward, cell=nn.GRUCell(4, 4), hidden=None)
    return Case(model, points(), state=lambda: model.hidden)


@case
def state_that_first_changes_late():
    def forward(self, x):
        if self.is_counting:
            self.calls += 1
        return self.net(x) / (1 + self.calls)

    def start_counting(step, model):
        model.is_counting = step.number >= 1

    model = with_forward(forward, is_counting=False, calls=0)
    return Case(model, points(), arguments=dict(callbacks=[start_counting]), state=lambda: model.calls)


@case
def spectral_and_weight_norm():
    spectral, weight = nn.utils.parametrizations.spectral_norm, nn.utils.parametrizations.weight_norm
    return Case(nn.Sequential(spectral(nn.Linear(4, 8)), nn.Tanh(), weight(nn.Linear(8, 3))), points())


@case
def inputs_changed_in_place():
    def forward(self, x, labels):
        logits = self.net(x.mul_(2))
        return F.cross_entropy(logits, labels, ignore_index=0) + logits.square().mean()

    return Case(with_forward(forward), points(), own_loss, sees_whole_batch=True)


# These use autograd within the model.


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@case
def custom_function():
    return Case(with_forward(lambda self, x: ReverseGradient.apply(4 * self.net(x))), points())


@case
def physics_informed():
    def forward(self, x):
        (slope,) = torch.autograd.grad(self.net(x.requires_grad_()).sum(), x, create_graph=True)
        return (slope - x.sin()).square().mean()

    return Case(with_forward(forward), [(x,) for x, _ in points()], own_loss)


@case
def reentrant_checkpoints_of_one_block():
    def forward(self, x):
        hidden = self.first(x)
        for _ in range(2):
            hidden = checkpoint(self.block, hidden, use_reentrant=True)
        return checkpoint(self.net, hidden, use_reentrant=False)

    model = with_forward(forward, first=nn.Linear(4, 4), block=mlp(4, 4))
    return Case(model, points(), arguments=dict(bucket_mb=1e-4))


# These have unusual types or losses.


@case
def complex_weights():
    def forward(self, x):
        return self.net(torch.fft.irfft(torch.fft.rfft(x) * self.modes * self.phase, 4))

    tensors = dict(
        modes=nn.Parameter(torch.randn(3, dtype=torch.complex128)), phase=nn.Buffer(torch.full((3,), 1j))
    )
    return Case(with_forward(forward, **tensors), points())


@case
def sparse_gradients():
    model = nn.Sequential(nn.Embedding(10, 4, sparse=True), mlp())
    return Case(model, [(index % 10, index % 3) for index in range(SAMPLES)])


@case
def sparse_adam():
    arguments = dict(optimizer=lambda weights: torch.optim.SparseAdam(weights, 0.01))
    return Case(
        nn.Embedding(10, 3, sparse=True),
        [(index % 10, index % 3) for index in range(SAMPLES)],
        classify,
        arguments,
    )


@case
def tied_weights():
    model = with_forward(
        lambda self, ids: self.head(self.embed(ids).tanh()), embed=nn.Embedding(10, 4), head=nn.Linear(4, 10)
    )
    model.head.weight = model.embed.weight
    return Case(model, [(index % 10, index % 7) for index in range(SAMPLES)])


@case
def summed_loss():
    loss = nn.CrossEntropyLoss(reduction="sum")
    return Case(
        mlp(),
        points(),
        lambda model, batch: loss(model(batch[0]), batch[1]),
        dict(loss=loss),
        sees_whole_batch=True,
    )


@case
def loss_that_couples_samples():
    def dice(logits, labels):
        shares, wanted = logits.softmax(1), F.one_hot(labels, 3)
        return 1 - (2 * (shares * wanted).sum(0) / (shares + wanted).sum(0)).mean()

    return Case(
        mlp(),
        points(),
        lambda model, batch: dice(model(batch[0]), batch[1]),
        dict(loss=dice),
        sees_whole_batch=True,
    )


@case
def class_weights():
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5]), label_smoothing=0.1)
    model = with_forward(lambda self, x: self.net(x))
    return Case(
        model,
        points(),
        lambda model, batch: loss(model(batch[0]), batch[1]),
        dict(loss=loss),
        sees_whole_batch=True,
    )


@case
def sum_and_count():
    def forward(self, x, mask):
        return (self.net(x).square() * mask).sum(), mask.sum()

    data = [(x, torch.rand(3) < 0.6) for x, _ in points()]
    return Case(with_forward(forward), data, own_loss, sees_whole_batch=True)


@case
def loss_after_the_logits():
    def forward(self, ids, targets=None):
        logits = self.net(self.embed(ids))
        penalty = 0.1 * logits.logsumexp(-1).square().mean()
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0) + penalty

    data = [(ids, ids % 3) for ids in torch.randint(10, (SAMPLES, 5))]
    model = with_forward(forward, embed=nn.Embedding(10, 4))
    return Case(model, data, lambda model, batch: model(*batch)[1], sees_whole_batch=True)


@case
def cross_entropy_for_each_sample():
    def forward(self, ids, labels):
        rows = zip(self.net(self.embed(ids)), labels, strict=True)
        return torch.stack(
            [F.cross_entropy(logits, wanted, ignore_index=0) for logits, wanted in rows]
        ).mean()

    data = [(ids, torch.cat([ids[:4] % 3, torch.tensor([1])])) for ids in torch.randint(10, (SAMPLES, 5))]
    return Case(with_forward(forward, embed=nn.Embedding(10, 4)), data, own_loss, sees_whole_batch=True)


@case
def several_scalars_and_a_loss():
    def forward(self, x, labels=None):
        logits = self.net(x)
        terms = {"z_loss": logits.square().mean(), "ce": F.cross_entropy(logits, labels)}
        return terms | {"total_loss": sum(terms.values())}

    arguments = dict(loss=lambda output, _: output["total_loss"])
    return Case(with_forward(forward), points(), lambda model, batch: model(*batch)["total_loss"], arguments)


# These need the user's optimizer, scheduler or callback.


@case
def lbfgs():
    arguments = dict(optimizer=lambda weights: torch.optim.LBFGS(weights, 0.1, max_iter=3))
    return Case(mlp(), points(), classify, arguments)


@case
def optimizer_with_a_cycle():
    arguments = dict(
        optimizer=lambda weights: torch.optim.NAdam(
            [{"params": weights[:2], "eps": 1e-3}, {"params": weights[2:]}]
        ),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 6),
    )
    return Case(mlp(), points(), classify, arguments)


@case
def callback_that_clips_and_freezes():
    norms = []

    def after_update(step, model):
        model[2].weight.data = model[2].weight.data.clamp(-0.2, 0.2)
        model[0].requires_grad_(step.number != 0)
        norms.append(model[2].weight.norm().item())
        step.log(norm=norms[-1])

    return Case(mlp(), points(), classify, dict(callbacks=[after_update]), lambda: norms)


@case
def collator_that_pops_a_key():
    def collate(items):
        labels = torch.stack([item.pop("label") for item in items])
        return default_collate(items) | {"labels": labels}

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.net(x), labels)}

    class Rows(list):
        def __getitem__(self, index):
            return dict(super().__getitem__(index))

    data = Rows(dict(x=x, label=y) for x, y in points())
    return Case(with_forward(forward), data, loss_by_name, dict(collate_fn=collate))


@case
def counter_in_slots():
    @dataclasses.dataclass(slots=True)
    class Counter:
        calls: int = 0

    def forward(self, x):
        self.counter.calls += 1
        return self.net(x) * self.counter.calls / 10

    model = with_forward(forward, net=mlp())
    model.counter = Counter()
    return Case(model, points(), state=lambda: model.counter.calls)


@case
def late_write_through_data():
    def forward(self, x):
        if self.is_warm:
            self.centre.data.mul_(0.5).add_(x.mean(0))
        return self.net(x - self.centre)

    def warm_up(step, model):
        model.is_warm = step.number >= 1

    model = with_forward(forward, net=mlp())
    model.register_buffer("centre", torch.zeros(4))
    model.is_warm = False
    return Case(model, points(), arguments=dict(callbacks=[warm_up]))


@case
def layer_that_is_frozen_for_a_while():
    def freeze(step, model):
        if step.number in (0, 2):
            model[0].requires_grad_(step.number == 2)

    return Case(mlp(), points(), arguments=dict(callbacks=[freeze]))


@case
def callback_with_an_optimizer_of_its_own():
    probe, x = nn.Linear(3, 1), torch.randn(5, 4)
    optimizer = torch.optim.Adam(probe.parameters(), 0.1)

    def train_probe(_, model):
        optimizer.zero_grad()
        probe(model(x).detach()).square().mean().backward()
        optimizer.step()

    return Case(mlp(), points(), arguments=dict(callbacks=[train_probe]), state=probe.state_dict)


@case
def loss_that_reads_what_forward_has_stored():
    def forward(self, x):
        self.penalty = self.net[0](x).square().mean()
        return self.net(x)

    model = with_forward(forward, net=mlp())

    def loss(logits, y):
        return F.cross_entropy(logits, y) + model.penalty

    return Case(model, points(), lambda model, batch: loss(model(batch[0]), batch[1]), dict(loss=loss))


@case
def loss_that_reads_what_a_hook_has_collected():
    model, features = mlp(), {}
    model[1].register_forward_hook(lambda _, __, output: features.update(hidden=output))

    def loss(logits, y):
        return F.cross_entropy(logits, y) + features["hidden"].abs().mean()

    return Case(model, points(), lambda model, batch: loss(model(batch[0]), batch[1]), dict(loss=loss))


@case
def forward_that_takes_the_whole_tuple():
    model = with_forward(lambda self, batch: F.cross_entropy(self.net(batch[0]), batch[1]), net=mlp())
    return Case(model, points(), lambda model, batch: model(batch))
