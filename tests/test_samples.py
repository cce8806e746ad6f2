"""What fit reads of a Dataset, a sampler or a DataLoader, beside what a DataLoader gives."""

import argparse
import copy
import importlib
import mmap
import os
import random
import sqlite3
import threading
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

import lockstep
from harness import assert_close
from lockstep._collator import Collator
from lockstep._loading.columns import lengths_of, reader_of, table_of
from lockstep._loading.sampling import ByWeights, Sampled
from lockstep._pickling import load, store
from python_data import CLASSES, FEATURES, Points

RATE, BATCH = 0.1, 8
SETTINGS = dict(lr=RATE, global_batch_size=BATCH, batch_size=4, shuffle=False, epochs=3)
POINTS = Points(24)
X, Y = POINTS.x, POINTS.y


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def linear():
    torch.manual_seed(0)
    return nn.Linear(FEATURES, CLASSES).double()


def trained_on(batches):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.state_dict()


def fitted(data, **settings):
    lockstep.fit(model := linear(), data, **settings)
    return model.state_dict()


def elsewhere():
    """With a hostfile, fit pickles the data as it would for other hosts."""
    Path("hosts").write_text("localhost slots=2\n")
    return dict(hostfile="hosts")


class Made(Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        return self.item(index)


class Drifting(Dataset):
    """Each fetch changes the sample in place, and the collate_fn takes a key out of it."""

    def __init__(self):
        self.rows, self.epoch = [{"x": x.clone(), "y": y} for x, y in zip(X, Y, strict=True)], None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[(index + 5 * (self.epoch or 0)) % len(self.rows)]
        row["x"] += 0.5
        return row


def popping(rows):
    return torch.stack([row.pop("x") for row in rows]), torch.stack([row["y"] for row in rows])


@pytest.mark.parametrize("engine", ["graph", "eager"])
def test_each_epoch_starts_from_the_data_as_it_was_given_after_set_epoch(engine):
    def epochs():
        for epoch in range(3):
            (data := Drifting()).set_epoch(epoch)
            yield from DataLoader(data, BATCH, collate_fn=popping)

    data = Drifting()
    settings = SETTINGS | dict(collate_fn=popping, engine=engine, model_dir="run", num_workers=2)
    fitted(data, **settings | dict(train_steps=4), nproc=2)
    assert_close(fitted(data, **settings, nproc=1), trained_on(epochs()))
    assert data.epoch is None
    assert torch.equal(torch.stack([row["x"] for row in data.rows]), X)


@pytest.mark.parametrize("engine", ["graph", "eager"])
def test_a_sample_has_the_scripts_open_files_connections_and_module_state(engine, monkeypatch):
    Path("scales.py").write_text("import torch\nscale = torch.ones(1)\n")
    monkeypatch.syspath_prepend(Path.cwd())
    scales = importlib.import_module("scales")
    scales.scale = torch.tensor(2.0)
    Path("x").write_bytes(X.numpy().tobytes())
    labels, lock = sqlite3.connect(":memory:"), threading.Lock()
    labels.execute("create table labels (y)").executemany(
        "insert into labels values (?)", Y[:, None].tolist()
    )

    def item(index):
        with lock:
            file.seek(index * X[0].nbytes)
            os.sched_yield()  # Another worker would move a position that they shared.
            x = torch.frombuffer(bytearray(file.read(X[0].nbytes)), dtype=X.dtype)
        return x * scales.scale, labels.execute(
            "select y from labels where rowid = ?", [index + 1]
        ).fetchone()[0]

    with open("x", "rb", buffering=0) as file:
        ours = fitted(Made(item), **SETTINGS, engine=engine, nproc=2, num_workers=2)
        assert file.tell() == 0
    assert_close(ours, trained_on(list(DataLoader(TensorDataset(2 * X, Y), BATCH)) * 3))


def test_samples_that_a_pickle_would_change_are_refused_for_other_hosts(monkeypatch):
    monkeypatch.setattr(np, "scale_of_a_test", 2, raising=False)
    data = Made(lambda index, x=X: (x[index] * getattr(np, "scale_of_a_test", 1), 0))
    for engine in ("graph", "eager"):
        with pytest.raises(lockstep.TrainingError, match="samples are not those of the script"):
            fitted(data, engine=engine, **elsewhere())


class Noisy(Dataset):
    """Draws from unseeded generators of its own, one of which it makes at its first fetch."""

    def __init__(self):
        self.python, self.transform, self.late = (
            random.Random(),
            argparse.Namespace(rng=np.random.default_rng()),
            None,
        )

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        self.late = self.late or np.random.RandomState()
        draws = [self.python.random(), self.transform.rng.random(), self.late.rand()]
        with open("draws", "a") as log:
            print(*draws, file=log)
        return torch.tensor([*draws, 0, 0]).double(), Y[index]


@pytest.mark.parametrize("engine", ["graph", "eager"])
def test_generators_that_a_data_set_holds_are_seeded_for_each_sample(engine, capsys):
    whole = fitted(Noisy(), **SETTINGS, engine=engine, nproc=2, num_workers=2)
    assert len(set(Path("draws").read_text().split())) >= 3 * 3 * len(Y)
    fitted(Noisy(), **SETTINGS | dict(train_steps=4), engine=engine, model_dir="run")
    assert_close(fitted(Noisy(), **SETTINGS, engine=engine, model_dir="run", nproc=2), whole)
    assert "differs each time" not in capsys.readouterr().out


def test_a_sample_that_draws_only_rarely_is_seeded_too():
    def rare(index):
        return X[index] + (torch.rand(()) if index == 2 else 0), Y[index]

    def always(index):
        noise = torch.rand(())
        return X[index] + (noise if index == 2 else 0), Y[index]

    settings = SETTINGS | dict(engine="eager")
    assert_close(fitted(Made(rare), **settings), fitted(Made(always), **settings))


def test_getitems_reads_a_micro_batch_at_once_and_worker_init_fn_is_called():
    class Batched(Dataset):
        scale = None

        def __len__(self):
            return len(Y)

        def __getitems__(self, indices):
            return self.scale * X[indices], Y[indices]

    def init(_):
        get_worker_info().dataset.scale = 3

    loader = DataLoader(Batched(), BATCH, collate_fn=tuple, num_workers=1, worker_init_fn=init)
    assert_close(fitted(loader, lr=RATE, epochs=1), trained_on(DataLoader(TensorDataset(3 * X, Y), BATCH)))


def test_a_collate_fn_that_drops_samples_trains_eagerly():
    def dropping(rows):
        return default_collate([row for row in rows if row is not None])

    data = Made(lambda index: None if index == 3 else POINTS[index])
    ours = fitted(data, collate_fn=dropping, **SETTINGS | dict(batch_size=BATCH))
    assert_close(ours, trained_on(list(DataLoader(data, BATCH, collate_fn=dropping)) * 3))


def test_held_out_samples_that_are_augmented_are_warned_of(capsys):
    fitted(Points(noise=True), validation_fraction=0.3, epochs=1, engine="eager")
    assert "evaluates on augmented samples" in capsys.readouterr().out


class Counting:
    """Remembers its earlier epochs, as many samplers do."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(torch.arange(len(Y)).roll(self.epoch)[:19].tolist())


def seeded():
    return torch.Generator().manual_seed(3)


LOADERS = {
    "shuffled": lambda: DataLoader(POINTS, 7, shuffle=True, generator=seeded(), drop_last=True),
    "weighted": lambda: DataLoader(POINTS, 6, sampler=WeightedRandomSampler(Y + 1, 30, generator=seeded())),
    "own": lambda: DataLoader(
        POINTS, 5, sampler=Counting(), collate_fn=lambda rows: default_collate(rows[1:] * 2)
    ),
    "even batches": lambda: DataLoader(POINTS, batch_sampler=[[3, 1, 4], [1, 5, 9]]),
    "buckets": lambda: DataLoader(POINTS, batch_sampler=[[3, 1, 4], [1], [5, 9, 2, 6]]),
    "whole batches": lambda: DataLoader(TensorDataset(X, Y), None, sampler=BatchSampler(range(24), 9, False)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_dataloader_gives_its_own_batches_across_a_resume_on_other_ranks(name):
    loader = LOADERS[name]()
    expected = trained_on(batch for _ in range(3) for batch in loader)
    settings = dict(lr=RATE, epochs=3, model_dir="run", engine="graph" if name == "weighted" else "eager")
    fitted(LOADERS[name](), **settings, train_steps=5, nproc=2)
    assert_close(fitted(LOADERS[name](), **settings), expected)


def test_a_distributed_sampler_gives_the_global_batches_of_its_ranks_and_evaluation_its_own_samples():
    samplers = [DistributedSampler(POINTS, 2, rank, seed=4) for rank in range(2)]

    def global_batches():
        for epoch in range(2):
            for sampler in samplers:
                sampler.set_epoch(epoch)
            for first, second in zip(*(BatchSampler(sampler, 4, False) for sampler in samplers), strict=True):
                yield X[first + second], Y[first + second]

    model, loader = linear(), DataLoader(POINTS, 4, sampler=copy.copy(samplers[0]))
    scored = DataLoader(POINTS, 2, sampler=SubsetRandomSampler([1, 2, 7]))
    run = lockstep.fit(model, loader, scored, lr=RATE, epochs=2, nproc=2)
    assert_close(model.state_dict(), trained_on(global_batches()))
    assert run.metrics["loss"] == pytest.approx(F.cross_entropy(model(X[[1, 2, 7]]), Y[[1, 2, 7]]).item())


def test_weights_draw_in_their_proportions_and_anew_in_each_epoch():
    data = Sampled(range(30_000), ByWeights([0, 1, 3] * 10_000, 30_000))
    first, second = (data.order_in(1, epoch) for epoch in range(2))
    assert np.bincount(first % 3) / len(first) == pytest.approx([0, 0.25, 0.75], abs=0.01)
    assert (first != second).any()
    assert (data.order_in(1, 0) == first).all()


def test_weights_reach_fit():
    only = [float(index == 3) for index in range(len(Y))]
    ours = fitted(POINTS, sampler=only, lr=RATE, global_batch_size=BATCH, epochs=1, nproc=2)
    assert_close(ours, trained_on([(X[3:4], Y[3:4])] * 3))


@pytest.mark.parametrize(
    ("data", "keywords", "words"),
    [
        (POINTS, dict(sampler=[1, 2]), "a weight for each of 24"),
        (POINTS, dict(sampler=-torch.ones(24)), "at least 0"),
        (POINTS, dict(sampler=iter(range(3))), "takes a Sampler"),
        (POINTS, dict(sampler=Counting(), shuffle=True), "leave out shuffle"),
        (POINTS, dict(sampler=Counting(), validation_fraction=0.1), "holds out"),
        (POINTS, dict(streams=2), "for an IterableDataset"),
        (DataLoader(POINTS), dict(sampler=Counting()), "a sampler of its own"),
        (DataLoader(POINTS, collate_fn=list), dict(collate_fn=tuple), "a collate_fn of its own"),
        (DataLoader(POINTS, 3), dict(batch_size=2, global_batch_size=4), "is neither"),
        (type("Own", (DataLoader,), {"__iter__": iter})(POINTS), {}, "an __iter__ of its own"),
        (Subset(TensorDataset(X, Y), [1, 2, 24]), {}, "IndexError"),
        (DataLoader(POINTS, batch_sampler=[[0], [1, 2]]), dict(batch_size=2), "can't be cut"),
    ],
)
def test_what_contradicts_itself_is_refused(data, keywords, words):
    with pytest.raises(lockstep.TrainingError, match=words):
        fitted(data, **keywords)


ARROW = datasets.Dataset.from_dict(
    {"x": X.tolist(), "flag": [True] * 24, "name": list(map(str, range(24))), "labels": Y.tolist()}
)


@pytest.mark.parametrize(
    "data",
    [
        TensorDataset(X, Y),
        Subset(TensorDataset(X, Y), [-1, *range(20)]),
        X.numpy(),
        ARROW,
        ARROW.shuffle(seed=0).with_format("torch", ["x", "labels"]),
        Subset(ARROW.with_format("numpy", ["x"]), range(2, 24)),
    ],
)
def test_columns_give_the_batch_that_their_rows_would(data):
    stack, ids = Collator.of(nn.Linear(1, 1), None), [5, 0, 17, 5]
    ours, theirs = reader_of(data, stack)(np.array(ids)), stack([data[index] for index in ids])
    if isinstance(ours, dict):
        assert ours.pop("name", None) == theirs.pop("name", None)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_uneven_rows_are_not_taken_for_columns_but_their_lengths_are_known():
    data, stack = (
        datasets.Dataset.from_dict({"ids": [[1], [1, 2, 3], [4, 5]]}),
        Collator.of(nn.Module(), None),
    )
    assert reader_of(data, stack)(np.arange(3)) is None
    assert table_of(data, stack) is None
    assert lengths_of(Subset(data, [2, 1]), [1, 0]) == [3, 2]


def test_a_pickle_has_only_a_slices_values_and_maps_arrays():
    whole = torch.zeros(1 << 20)
    np.save("rows.npy", np.arange(1 << 20).reshape(-1, 4))
    mapped, array = np.load("rows.npy", mmap_mode="r")[7::2, 1:], np.arange(1 << 16)
    store(
        [whole[:4], [*whole[4:12], torch.from_numpy(array)[:1]], mapped, array], Path("data.pt"), nn.Module()
    )
    assert Path("data.pt").stat().st_size < array.nbytes + (1 << 17)
    first, _, mapped_again, array_again = load(Path("data.pt"))
    assert torch.equal(first, whole[:4])
    assert np.array_equal(mapped_again, mapped)
    assert isinstance(mapped_again.base.base, mmap.mmap)
    assert np.array_equal(array_again, array)
    assert not array_again.flags.owndata


@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_memory_map_larger_than_memory_trains_in_place(is_pickled):
    rows = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // X[0].nbytes
    np.memmap("huge", X.numpy().dtype, "w+", shape=(rows, FEATURES))[-len(X) :] = X
    huge, sizes = np.memmap("huge", X.numpy().dtype, "r", shape=(rows, FEATURES)), []

    def item(index, y=Y):
        return torch.tensor(huge[index - len(y)]), y[index]

    def note(_):
        sizes.append(sum(path.stat().st_size for path in Path("run/fit").iterdir()))

    ours = fitted(Made(item), **SETTINGS, model_dir="run", on_event=note, **elsewhere() if is_pickled else {})
    assert_close(ours, trained_on(list(DataLoader(POINTS, BATCH)) * 3))
    assert max(sizes) < 1 << 20


def test_outputs_may_be_reduced_before_the_metrics_get_them():
    model = linear()
    run = lockstep.fit(
        model,
        POINTS,
        POINTS,
        preprocess_logits_for_metrics=lambda outputs, targets: outputs.argmax(1) == targets,
        metrics=lambda hits, _: {"places": (hits * torch.arange(len(hits))).sum()},
        nproc=3,
        **SETTINGS,
    )
    assert run.metrics["places"] == ((model(X).argmax(1) == Y) * torch.arange(len(Y))).sum()
