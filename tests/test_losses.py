"""A model's own loss is that of the whole global batch, however that is cut into ranks and micro-batches."""

import copy
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lockstep
import zoo
from harness import DEVICE, Run, assert_close

IDS, LENGTH, BATCH, RATE = 12, 6, 8, 0.3


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Tokens(nn.Module):
    def __init__(self, loss_of):
        super().__init__()
        self.embed, self.head = nn.Embedding(IDS, 4), nn.Linear(4, IDS)
        self.balance = nn.Parameter(torch.tensor(0.3))
        self.register_buffer("weights", torch.rand(IDS) / 50)  # a batch's sum of them is below 1
        self.loss_of = loss_of

    def forward(self, ids, labels):
        return self.loss_of(self, self.head(self.embed(ids)), labels)


def tokens(count=3 * BATCH - 3):
    """Rows have any number of labels, and the first three, a whole slice, have none."""
    ids, labels = torch.randint(IDS, (2, count, LENGTH))
    kept = torch.randint(LENGTH + 1, (count, 1)).index_fill(0, torch.arange(3), 0)
    return ids, labels.masked_fill(torch.arange(LENGTH) >= kept, -100)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def added_in_place(_, logits, labels):
    loss = logits.square().mean()
    loss += entropy(logits, labels)
    loss /= 2
    return loss


def added_to_zeros(_, logits, labels):
    loss = logits.new_zeros(())
    loss += entropy(logits, labels)
    return loss


def of_changed_labels(_, logits, labels):
    labels = labels.clone()
    labels[labels == 3] = -100
    return entropy(logits[:, :-1].contiguous(), labels[:, 1:])


LOSSES = {
    "ignored": lambda _, x, y: entropy(x, y),
    "weighted and smoothed": lambda m, x, y: entropy(x, y, weight=m.weights, label_smoothing=0.1),
    "nll, another index": lambda _, x, y: F.nll_loss(x.log_softmax(-1).mT, y.clamp(min=0), ignore_index=0),
    "sum of terms": lambda m, x, y: (
        1 + (-m.balance).exp() * entropy(x, y) + m.balance - 0.1 * entropy(x[:, :2], y[:, -2:].abs() % IDS)
    ),
    "stacked": lambda m, x, y: torch.stack([entropy(x, y), entropy(-x, y, weight=m.weights)]).mean(),
    "soft labels": lambda m, x, y: F.cross_entropy(
        x.mT, (m.weights[:, None] * y[:, None]).sin().softmax(1), m.weights, label_smoothing=0.1
    ),
    "in place": added_in_place,
    "changed labels": of_changed_labels,
    "selected rows": lambda _, x, y: F.cross_entropy(x[(kept := y >= 0)], y[kept]),
    "the model's own labels": lambda _, x, y: entropy(
        x, torch.where((x[..., 0] > 0) & (y >= 0), x.argmax(-1), -100)
    ),
}


def in_pytorch(model, *arrays, skip=(), **options):
    model, losses = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(model.parameters(), options.pop("lr", RATE), **options)
    for step, batch in enumerate(zip(*(array.split(BATCH) for array in arrays), strict=True)):
        if step not in skip:
            optimizer.zero_grad()
            losses.append(model(*batch))
            losses[-1].backward()
            optimizer.step()
    return model, [loss.item() for loss in losses]


def run_on(ids, labels, **flags):
    folder = zoo.write_arrays(Path("arrays"), ids=ids, labels=labels)
    usual = dict(task="custom", dtype="float64", shuffle=False, momentum=0, lr=RATE, epochs=1, log_steps=1)
    return Run(
        Path("run"),
        model="model.pt2",
        datadir=folder,
        global_batch_size=BATCH,
        **usual | dict(device=DEVICE) | flags,
    )


def export_quietly(model, *arguments, **keywords):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*the rank count")
        lockstep.export(model, *arguments, "model.pt2", **keywords)


@pytest.mark.parametrize("name", LOSSES)
def test_three_ranks_with_accumulation_give_the_whole_batchs_loss(name):
    model, (ids, labels) = Tokens(LOSSES[name]).double(), tokens()
    export_quietly(model, (ids[3:], labels[3:]))
    expected, losses = in_pytorch(model, ids, labels)
    run = run_on(ids, labels, batch_size=2)
    assert "warning" not in run.attempt(3).expect(0).err
    assert_close(run.weights(), expected.state_dict())
    assert run.column("loss") == pytest.approx(losses, abs=1e-8)
    assert run.column("loss", "eval") == pytest.approx([expected(ids, labels).item()], abs=1e-8)


@pytest.mark.parametrize("fusion", ["on", "off"])
def test_each_member_of_an_array_has_its_own_counts_in_a_plain_archive(fusion):
    model, (ids, labels) = Tokens(LOSSES["the model's own labels"]).double(), tokens()
    batch = {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, (ids, labels), dynamic_shapes=(batch, batch)), "model.pt2")
    run = run_on(ids, labels, lr=[RATE, 3], fusion=fusion).train(2)
    for member, rate in enumerate([RATE, 3]):
        assert_close(run.weights(member), in_pytorch(model, ids, labels, lr=rate)[0].state_dict())


def test_labels_that_the_model_draws_are_counted_as_it_draws_them():
    def loss_of(model, logits, labels):
        """Every label costs log(IDS), so any miscount shows."""
        kept = torch.rand_like(F.dropout(logits)[..., 0]) < 0.5
        return entropy(0 * F.dropout(logits), torch.where(kept, labels.abs() % IDS, -100))

    ids, labels = tokens()
    export_quietly(Tokens(loss_of).double(), (ids, labels))
    run = run_on(ids, labels, batch_size=2).train(2)
    assert run.column("loss") == pytest.approx([torch.tensor(IDS).double().log().item()] * 3, abs=1e-12)


def masked_error(output, target):
    known = target >= 0
    return ((output[..., 0] - target).square() * known).sum(), known.sum()


@pytest.mark.parametrize("loss", [masked_error, lambda x, y: ((x[..., 0] - y / 50).abs().sum(), y.numel())])
def test_a_loss_may_return_its_sum_and_count(loss):
    model, (ids, labels) = nn.Embedding(IDS, 1).double(), tokens()
    whole = Tokens(None)
    whole.forward = lambda ids, labels: torch.div(*loss(whole.embed(ids), labels))
    whole.embed = copy.deepcopy(model)
    optimizer = torch.optim.SGD(whole.embed.parameters(), RATE)
    for batch in zip(ids.split(BATCH), labels.split(BATCH), strict=True):
        optimizer.zero_grad()
        whole(*batch).backward()
        optimizer.step()

    data = list(zip(ids, labels, strict=True))
    settings = dict(shuffle=False, global_batch_size=BATCH, batch_size=2, lr=RATE, epochs=1, device=DEVICE)
    run = lockstep.fit(model, data, data, loss=loss, nproc=3, **settings)
    assert_close(model.state_dict(), whole.embed.state_dict())
    assert run.metrics["loss"] == pytest.approx(whole(ids, labels).item(), abs=1e-8)


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 5, 0.1]).double()])
def test_a_classifier_with_class_weights_and_unlabelled_rows(weight):
    model, x = nn.Linear(4, 3).double(), torch.randn(2 * BATCH, 4).double()
    y = torch.randint(3, [len(x)]).index_fill(0, torch.tensor([0, 1, 2, 9]), -100)
    loss = nn.CrossEntropyLoss(weight)
    expected = copy.deepcopy(model)
    for batch in zip(x.split(BATCH), y.split(BATCH), strict=True):
        gradients = torch.autograd.grad(loss(expected(batch[0]), batch[1]), list(expected.parameters()))
        for parameter, gradient in zip(expected.parameters(), gradients, strict=True):
            parameter.data -= RATE * gradient

    data = list(zip(x, y, strict=True))
    settings = dict(shuffle=False, global_batch_size=BATCH, lr=RATE, epochs=1, device=DEVICE)
    run = lockstep.fit(model, data, data, loss=None if weight is None else loss, nproc=3, **settings)
    assert_close(model.state_dict(), expected.state_dict())
    assert run.metrics["loss"] == pytest.approx(loss(expected(x), y).item(), abs=1e-8)
    assert run.metrics["accuracy"] == pytest.approx(100 * (expected(x).argmax(1) == y).sum().item() / 12)


def test_a_step_without_a_label_changes_nothing_and_warns():
    model, (ids, labels) = Tokens(LOSSES["ignored"]).double(), tokens()
    labels[BATCH : 2 * BATCH] = -100
    export_quietly(model, (ids, labels))
    options = dict(momentum=0.9, weight_decay=0.1)
    run = run_on(ids, labels, ema_decay=0.5, ema_warmup=False, **options)
    run.attempt(2).expect(0, "step 2: no sample of the global batch has a label")
    first, last = (
        in_pytorch(model, ids, labels, skip=skip, **options)[0].state_dict() for skip in ([1, 2], [1])
    )
    average = {
        name: (tensor + first[name] + 2 * last[name]) / 4 for name, tensor in model.state_dict().items()
    }
    assert_close(run.weights(), average)
    assert run.column("step") == [1, 3]


def test_data_without_a_label_is_refused_and_one_label_at_its_end_is_enough():
    model, (ids, labels) = Tokens(added_to_zeros).double(), tokens()
    export_quietly(model, (ids, labels))
    labels[:] = -100
    run_on(ids, labels).attempt(2).expect(2, "no sample of the training data has a label")
    labels[-1, -1] = 1
    assert run_on(ids, labels).train(2).column("step") == [3]


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda _, x, y: entropy(x, y, reduction="none").sum() / (y != -100).sum(),
        lambda _, x, y: (x - y[..., None]).square().mean().sqrt(),
        lambda _, x, y: entropy(x, y).square(),
        lambda m, x, y: entropy(x + x.flip(0) if m.training else x, y),
    ],
    ids=["a mean over tokens by hand", "root of a mean", "function of a term", "coupled in training"],
)
def test_any_other_loss_is_warned_of_at_export(loss_of):
    with pytest.warns(
        UserWarning, match=r"the rank count and batch_size change the training.*\(sum, count\)"
    ):
        lockstep.export(Tokens(loss_of), tuple(torch.zeros(2, 2, LENGTH).long()), "model.pt2")


@pytest.mark.parametrize("form", [torch.nan_to_num, lambda loss: loss], ids=["summed", "by the batch size"])
def test_a_summed_ctc_loss_is_the_global_batchs_in_any_wrapping(form):
    def loss_of(_, logits, labels):
        rows = torch.ones_like(labels[:, 0])
        scores = logits.log_softmax(-1).transpose(0, 1)
        loss = F.ctc_loss(scores, labels[:, :2].abs() % 5 + 1, LENGTH * rows, 2 * rows, reduction="sum")
        return form(loss) / (1 if form is torch.nan_to_num else len(labels))

    model, (ids, labels) = Tokens(loss_of).double(), tokens()
    export_quietly(model, (ids, labels))
    run = run_on(ids, labels, batch_size=2, lr=0.01).train(2)
    assert_close(run.weights(), in_pytorch(model, ids, labels, lr=0.01)[0].state_dict())


def test_the_trainer_warns_of_a_term_that_it_cannot_take_out():
    model, (ids, labels) = Tokens(lambda _, x, y: entropy(x, y.abs() % IDS).square()).double(), tokens()
    torch.export.save(
        torch.export.export(model, (ids, labels), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2),
        "model.pt2",
    )
    run = run_on(ids, labels)
    run.attempt().expect(0, "a function of a mean cross-entropy")
    assert_close(run.weights(), in_pytorch(model, ids, labels)[0].state_dict())


def test_logits_are_computed_only_where_there_is_a_label():
    model, (ids, labels) = Tokens(of_changed_labels).double(), tokens()
    model.head = nn.Linear(4, 2048).double()  # wide enough for our own kernel
    export_quietly(model, (ids, labels))
    run = run_on(ids, labels, device="cpu", print_graphs=True)
    run.attempt().expect(0, "lockstep::linear_cross_entropy")
    assert_close(run.weights(), in_pytorch(model, ids, labels)[0].state_dict())


@pytest.mark.parametrize(
    "flags",
    [{}, dict(recompute="1"), dict(lr=[RATE, RATE], fusion="on")],
    ids=["plain", "recomputed", "fused"],
)
def test_a_vocabularys_logits_exist_a_chunk_at_a_time(flags):
    """A GPU's chunks are larger than this batch."""
    count, length, rows = 2**14, 75, 4
    model = nn.Sequential(nn.Embedding(count, 4), nn.Linear(4, count)).double()
    model[1].weight = model[0].weight
    ids = torch.randint(count, [rows * length + 1])
    np.save("train.npy", ids.numpy())
    lockstep.export(model, ids[: 2 * length].view(2, -1), "model.pt2")
    settings = dict(
        task="transformer", model="model.pt2", datadir=".", mode="train", experiment="plain", dtype="float64"
    )
    run = Run(
        Path("run"), **settings | dict(global_batch_size=rows, train_steps=2, lr=RATE, device="cpu") | flags
    )
    step = run.operators()[0]
    assert "fusion" in flags or [line for line in step if re.search(rf"\[(300|4, 75), {count}\]", line)] == []
    assert "fusion" in flags or any(f"[150, {count}]" in line for line in step)
    windows = ids.unfold(0, length + 1, length)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(run.column("step")[-1]):
        optimizer.zero_grad()
        entropy(model(windows[:, :-1]), windows[:, 1:]).backward()
        optimizer.step()
    assert_close(run.weights(1 if "fusion" in flags else None), model.state_dict())


class TiedHead(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.embed, self.head = nn.Embedding(2048, 4), head

    def forward(self, ids, labels):
        logits = self.head(self.embed(ids), self.embed.weight)
        return F.cross_entropy(logits.reshape(-1, 2048), labels.flatten())


@pytest.mark.parametrize(
    "head", [lambda x, table: x @ table.T, lambda x, table: F.linear(x.view(-1, 4), table)], ids=["@", "flat"]
)
def test_heads_as_people_write_them_are_chunked_in_any_layout(head):
    model, (ids, labels) = TiedHead(head).double(), tokens()
    export_quietly(model, (ids, labels))
    run = run_on(ids, labels, print_graphs=True, channels_last=False)
    run.attempt().expect(0, "lockstep::linear_cross_entropy")
    assert_close(run.weights(), in_pytorch(model, ids, labels)[0].state_dict())
