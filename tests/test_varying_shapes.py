"""Micro-batches that have shapes of their own, and samples that are grouped by length."""

import collections
import copy
import json
import os
import random
import statistics
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lockstep
import zoo
from harness import DEVICE, Run, assert_close
from hugging_face import IDS, pad
from lockstep._loading.grouping import balance_lengths

BATCH, RATE = 12, 0.2
IN_ORDER = dict(shuffle=False, global_batch_size=BATCH, lr=RATE, epochs=1, device=DEVICE, engine="graph")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(IDS, 4), nn.Dropout(dropout), nn.Linear(4, 3)
        self.double()

    def forward(self, input_ids):
        return self.head(self.drop(self.embed(input_ids).cumsum(1).tanh()))


def tagged(lengths):
    rows = [torch.randint(4, IDS, [length]) for length in lengths]
    return [{"input_ids": row, "labels": row % 3} for row in rows]


def tagging_loss(model, samples):
    batch = pad(samples)
    return F.cross_entropy(model(batch["input_ids"]).mT, batch["labels"])


def in_pytorch(model, data, loss_of=tagging_loss):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for first in range(0, len(data), BATCH):
        optimizer.zero_grad()
        loss_of(model, data[first : first + BATCH]).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("seed", range(20))
def test_balancing_takes_each_sample_once_and_is_no_slower_than_slices_in_order(seed):
    chance = random.Random(seed)
    ranks, rows, launch_overhead = chance.randint(1, 8), chance.randint(1, 16), chance.choice([1, 64, 4096])
    lengths = [int(chance.lognormvariate(4, 1)) + 1 for _ in range(chance.randint(1, 3 * ranks * rows))]

    def cost(hand):
        return sum(len(run) * max(lengths[row] for row in run) + launch_overhead for run in hand)

    by_rank = balance_lengths(lengths, ranks, rows, launch_overhead)
    assert sorted(row for hand in by_rank for run in hand for row in run) == list(range(len(lengths)))
    assert all(0 < len(run) <= rows for hand in by_rank for run in hand)
    slices = np.array_split(range(len(lengths)), ranks)
    in_order = [[part[first : first + rows] for first in range(0, len(part), rows)] for part in slices]
    assert max(map(cost, by_rank)) <= 1.1 * max(map(cost, in_order))


def test_grouping_pads_less_and_balances_the_ranks_and_the_weights_stay(tmp_path):
    data = tagged([*range(1, 7), *range(250, 850, 100)])
    random.Random(0).shuffle(data)
    model, tokens = Tagger(), {}
    expected = in_pytorch(model, data)

    def logged(items):
        with open(tmp_path / f"tokens-{os.environ.get('OMPI_COMM_WORLD_RANK')}", "a") as log:
            print(json.dumps([len(item["labels"]) for item in items]), file=log)
        return pad(items)

    for grouped in (True, False):
        trained = copy.deepcopy(model)
        lockstep.fit(trained, data, collate_fn=logged, nproc=2, group_by_length=grouped, **IN_ORDER)
        assert_close(trained.state_dict(), expected.state_dict())
        tokens[grouped] = []
        for log in tmp_path.glob("tokens-[01]"):
            # What comes before is the trainer's look at the data: one sample alone, or twice.
            batches = list(map(json.loads, log.read_text().splitlines()))
            start = max(n for n, batch in enumerate(batches) if len(batch) == 2 and len(set(batch)) == 1) + 2
            tokens[grouped].append(sum(len(batch) * max(batch) for batch in batches[start:]))
            log.unlink()
    real = sum(len(item["labels"]) for item in data)
    assert real <= sum(tokens[True]) < 1.1 * real
    assert max(tokens[True]) < 0.6 * real
    assert sum(tokens[False]) > 2 * real


def test_one_odd_length_among_even_ones_and_a_resume_with_dropout():
    data = tagged([5] * 31 + [300] + [5] * 40)
    model, unbroken = Tagger(0.3), Tagger(0.3)
    unbroken.load_state_dict(model.state_dict())
    settings = dict(
        collate_fn=pad,
        nproc=2,
        global_batch_size=BATCH,
        batch_size=4,
        validation_fraction=0.1,
        engine="graph",
    )
    lockstep.fit(unbroken, data, train_steps=12, device="cpu", **settings)
    for steps in (3, 12):
        lockstep.fit(
            model, data, train_steps=steps, device="cpu", model_dir="run", num_workers=steps // 3, **settings
        )
    assert_close(model.state_dict(), unbroken.state_dict(), 0)


@pytest.mark.parametrize("engine", ["graph", "eager"])
def test_metrics_and_predictions_come_as_lists_and_predictions_are_not_padded(engine):
    model, test = Tagger(), tagged([3, 9, 1, 4, 4, 7, 2])

    def metrics(outputs, targets):
        pairs = list(zip(outputs, targets, strict=True))
        return {
            "weighted": sum(
                number * output[target >= 0].sum() for number, (output, target) in enumerate(pairs)
            )
        }

    run = lockstep.fit(
        model,
        tagged(range(2, 14)),
        test,
        collate_fn=pad,
        metrics=metrics,
        nproc=2,
        batch_size=2,
        **IN_ORDER | dict(engine=engine),
    )
    expected = [model(item["input_ids"][None])[0].detach() for item in test]
    assert run.metrics["weighted"] == pytest.approx(
        sum(n * x.sum().item() for n, x in enumerate(expected)), abs=1e-8
    )
    assert run.metrics["loss"] == pytest.approx(tagging_loss(model, test).item(), abs=1e-8)
    outputs = lockstep.predict(model, test, collate_fn=pad, nproc=3, engine=engine)
    torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-8)


def test_images_of_any_size_go_one_by_one_without_a_collate_fn():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)).double()
    data = [
        (torch.randn(3, 4 + number % 5, 12 - number % 7).double(), number % 2) for number in range(BATCH + 2)
    ]

    def loss_of(model, samples):
        return F.cross_entropy(
            torch.cat([model(x[None]) for x, _ in samples]), torch.tensor([y for _, y in samples])
        )

    expected = in_pytorch(model, data, loss_of)
    run = lockstep.fit(model, data, data, nproc=3, batch_size=1, **IN_ORDER)
    assert_close(model.state_dict(), expected.state_dict())
    assert run.metrics["loss"] == pytest.approx(loss_of(expected, data).item(), abs=1e-8)


class Pooled(Tagger):
    """It averages over the padding too."""

    def forward(self, input_ids):
        return super().forward(input_ids).mean(1)


def test_a_model_that_sees_the_padding_is_warned_of_and_its_samples_stay_in_order():
    model = Pooled()
    data = [item | {"labels": number % 3} for number, item in enumerate(tagged([2, 400] * (BATCH // 2)))]
    expected = in_pytorch(
        model, data, lambda m, items: F.cross_entropy(m(pad(items)["input_ids"]), pad(items)["labels"])
    )
    with pytest.warns(
        UserWarning, match="output depends on the other samples of its micro-batch, or on their padding"
    ):
        lockstep.fit(model, data, collate_fn=pad, nproc=1, **IN_ORDER)
    assert_close(model.state_dict(), expected.state_dict())


class Branching(Tagger):
    def forward(self, input_ids):
        if input_ids.max() >= IDS - 1:
            raise ValueError("no such id")
        logits = super().forward(input_ids)
        logits = logits if input_ids.shape[1] > 1 else -logits
        return 2 * logits if input_ids.shape[1] > 100 else logits


@pytest.mark.parametrize(
    ("odd", "place", "error", "words"),
    [
        ([5] * 200, 0, lockstep.ExportError, r"branches on a size in test_varying_shapes\.py:\d+"),
        ([5] * 200, 2, lockstep.TrainingError, r"branches on a size in test_varying_shapes\.py:\d+"),
        ([IDS - 1], 2, lockstep.TrainingError, r"fails the model's own check in test_varying_shapes\.py:\d+"),
    ],
    ids=["seen at export", "met in training", "a check of values"],
)
def test_a_batch_that_takes_another_branch_than_the_export_is_an_error(odd, place, error, words):
    data = [{"input_ids": [5] * (2 + number % 4), "labels": [0] * (2 + number % 4)} for number in range(99)]
    data[place] = {"input_ids": odd, "labels": [0] * len(odd)}
    with pytest.raises(error, match=words):
        lockstep.fit(Branching(), data, collate_fn=pad, **IN_ORDER | dict(device="cpu"))


def test_a_length_of_one_that_takes_another_branch_and_a_loop_over_the_length_are_errors():
    class Chunked(Tagger):
        def forward(self, input_ids):
            logits = super().forward(input_ids)
            return sum(logits for _ in range((input_ids.shape[1] + 3) // 4))

    data = [{"input_ids": [5] * (9 + number % 4)} for number in range(99)]
    with pytest.raises(
        lockstep.ExportError, match="dimension 1 of 'input_ids' varies, but the export fixes it"
    ):
        lockstep.predict(Chunked(), data, collate_fn=pad, engine="graph")
    data[2] = {"input_ids": [5]}
    with pytest.raises(lockstep.TrainingError, match="branches on a size"):
        lockstep.predict(Branching(), data, collate_fn=pad, device="cpu", engine="graph")


def test_samples_of_no_length_may_fill_a_micro_batch():
    data = tagged([0, 0, 7, 0, 0, 300, 0, 0, 0, 1, 0, 4] * 2)
    model = Tagger()
    expected = in_pytorch(model, data)
    run = lockstep.fit(model, data, data, collate_fn=pad, nproc=2, batch_size=2, **IN_ORDER)
    assert_close(model.state_dict(), expected.state_dict())
    assert run.metrics["loss"] == pytest.approx(tagging_loss(model, data).item(), abs=1e-8)


def test_ranks_that_find_other_lengths_for_a_sample_do_not_train_on_it_twice():
    class ByRank(dict):
        def values(self):
            return [[0] * (900 if os.environ.get("OMPI_COMM_WORLD_RANK") == "1" else 2)]

    data = tagged([2, 3, 4] * 40)
    data[2] = ByRank(data[2])
    with pytest.raises(lockstep.TrainingError, match="different lengths for one sample"):
        lockstep.fit(Tagger(), data, collate_fn=pad, nproc=2, **IN_ORDER)


def test_no_sample_is_fetched_on_two_ranks(tmp_path):
    def noting(rows):
        with open(tmp_path / "fetches", "a") as log:
            print(*rows["number"], file=log)
        return {name: rows[name] for name in ("input_ids", "labels")}

    rows = [
        {name: torch.as_tensor(ids).tolist() for name, ids in item.items()}
        for item in tagged([2, 30, 4, 90] * 50)
    ]
    data = (
        datasets.Dataset.from_list(rows).add_column("number", list(range(len(rows)))).with_transform(noting)
    )

    def collate(items):
        return pad([{name: torch.tensor(ids) for name, ids in item.items()} for item in items])

    lockstep.fit(Tagger(), data, collate_fn=collate, nproc=2, **IN_ORDER | dict(epochs=1))
    counts = collections.Counter((tmp_path / "fetches").read_text().split())
    assert statistics.median(counts.values()) == 1  # The few samples that were probed have more.


def test_the_longest_sample_may_fill_a_mask_that_the_model_slices():
    class Causal(Tagger):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.ones(9, 9).tril().double() / 9)

        def forward(self, input_ids):
            length = input_ids.shape[1]
            return self.mask[:length, :length] @ super().forward(input_ids)

    model, data = Causal(), tagged([9, 2, 5, 3] * BATCH)
    expected = in_pytorch(model, data)
    lockstep.fit(model, data, collate_fn=pad, **IN_ORDER)
    assert_close(model.state_dict(), expected.state_dict())


def test_export_takes_dynamic_shapes_and_refuses_a_size_that_the_model_fixes():
    model, length = Tagger(), torch.export.Dim("length", max=64)
    ids, loss = torch.randint(IDS, (BATCH, 9)), lambda logits, y: F.cross_entropy(logits.mT, y)
    lockstep.export(
        model,
        ids[:, :4],
        "model.pt2",
        loss=loss,
        example_target=ids[:, :4] % 3,
        dynamic_shapes={"input_ids": {1: length}},
    )
    arrays = zoo.write_arrays(Path("arrays"), input_ids=ids, labels=ids % 3)
    run = Run(
        Path("run"), model="model.pt2", datadir=arrays, task="custom", dtype="float64", momentum=0, **IN_ORDER
    )
    expected = in_pytorch(model, [{"input_ids": row, "labels": row % 3} for row in ids])
    assert_close(run.train().weights(), expected.state_dict())

    with pytest.raises(
        lockstep.ExportError, match="dimension 1 of 'input' varies, but the export fixes it at 4"
    ):
        lockstep.export(nn.Linear(4, 2), torch.zeros(2, 4), "model.pt2", dynamic_shapes=[{1: length}])
    with pytest.raises(lockstep.ExportError, match="an entry for 'tokens'"):
        lockstep.export(model, ids, "model.pt2", dynamic_shapes={"tokens": {1: length}})


def test_a_branch_on_the_data_is_refused_with_its_line():
    class Skipping(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x[x > 0].numel() else x

    with pytest.raises(lockstep.ExportError, match=r"branches or loops on its data in .*numel\(\) else x`"):
        lockstep.export(Skipping(2, 2), torch.ones(2, 2), "model.pt2")


def pad_sounds(items):
    sounds, labels = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(sounds, batch_first=True), torch.tensor(labels)


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 2, 3)

    def forward(self, sound):
        return self.conv(sound[:, None]).mean(2)


@pytest.mark.parametrize(("collate_fn", "rows"), [(pad_sounds, 2), (None, 1)])
def test_sounds_that_are_mostly_cut_to_one_length_may_still_be_shorter(collate_fn, rows, tmp_path):
    data = [(torch.randn(7 if number in (2, 3) else 12).double(), number % 2) for number in range(64)]
    model = Listener().double()
    expected = copy.deepcopy(model)
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for sounds, labels in torch.utils.data.DataLoader(data, rows, collate_fn=collate_fn):
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(sounds), labels).backward()
        optimizer.step()
    settings = dict(
        shuffle=False, global_batch_size=rows, lr=0.1, epochs=1, nproc=1, device="cpu", engine="graph"
    )
    lockstep.fit(model, data, collate_fn=collate_fn, model_dir=tmp_path / "run", **settings)
    assert_close(model.state_dict(), expected.state_dict())


def test_a_batch_of_another_shape_between_replays_trains_as_without_them(with_test_trainer, tmp_path):
    """On two ranks, only the second has shorter sounds in the sixth step, and only in one micro-batch."""
    data = [(torch.randn(7 if number in (46, 47) else 12).double(), number % 2) for number in range(192)]
    settings = dict(
        shuffle=False, global_batch_size=8, batch_size=2, epochs=1, nproc=2, device="cpu", engine="graph"
    )
    model = Listener().double()
    eager = lockstep.fit(
        copy.deepcopy(model), data, collate_fn=pad_sounds, model_dir=tmp_path / "eager", **settings
    )
    with_test_trainer(TEST_REPLAY=-1)
    run = lockstep.fit(model, data, collate_fn=pad_sounds, model_dir=tmp_path / "replayed", **settings)
    assert "replay as one CUDA graph" in (run.path / "logs/trainer.log").read_text()
    assert_close(run.weights(), eager.weights(), 0)
