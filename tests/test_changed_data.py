"""A resume finds data that has changed, wherever that lies."""

import importlib
import os
import sqlite3
import sys
from collections import OrderedDict, UserDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_fit import Flaky, X, Y, contents, fit, network

import lockstep
from harness import assert_close
from lockstep._fingerprints import data_digest, function_digest
from lockstep._loading.record import digests_of
from on_disk import noise_png, put_arrays, put_images, put_shard, shard_members

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


class InDatabase:
    """Nothing that it holds shows its labels. Its inputs get noise from a global generator."""

    def __init__(self, name="labels.db"):
        self.path = os.path.abspath(name)

    def run(self, statement, rows=None):
        database = sqlite3.connect(self.path)
        with database:
            found = (
                database.executemany(statement, rows) if rows else database.execute(statement)
            ).fetchone()
        database.close()
        return found

    def filled(self):
        self.run("create table labels (label)")
        self.run("insert into labels values (?)", [[label] for label in Y.tolist()])
        return self

    def correct(self, index):
        self.run(f"update labels set label = 1 - label where rowid = {index + 1}")

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + torch.rand(4) / 10, self.run(f"select label from labels where rowid = {index + 1}")[
            0
        ]


def test_one_corrected_label_in_a_database_is_found_on_a_finished_run():
    data = InDatabase().filled()
    expected = fit(network(), data, epochs=2, model_dir="whole").weights()
    fit(network(), data)
    assert_close(fit(network(), data, epochs=2).weights(), expected, 0)
    data.correct(7)
    before = contents("run")
    with pytest.raises(lockstep.TrainingError, match=r"sample 7 of the training data: it has changed"):
        fit(network(), data, epochs=2)
    assert contents("run") == before
    fit(network(), data, epochs=3, allow_change="data")
    assert fit(network(), data, epochs=4).metrics == {}


def test_samples_are_checked_as_they_are_read():
    class ChangedLate(InDatabase):
        """It is corrected after the checks at the start, once the resume has begun to train."""

        def __getitem__(self, index):
            x, label = super().__getitem__(index)
            return x, label ^ (index == 150 and (Path(self.path).parent / "run/starts/0002.json").exists())

    data = ChangedLate().filled()
    fit(network(), data)
    with pytest.raises(
        lockstep.TrainingError, match=r"step 17: sample 150 of the training data: it has changed"
    ):
        fit(network(), data, epochs=2)


def test_rare_noise_from_a_generator_of_its_own_is_no_change():
    class Noisy(InDatabase):
        def __getitem__(self, index):
            return X[index] + (index % 13 == 5 and np.random.default_rng().random() < 0.3), Y[index]

    fit(network(), Noisy())
    assert len(fit(network(), Noisy(), epochs=2).history) == 20


def test_labels_are_checked_beside_inputs_that_never_repeat():
    class Noisy(InDatabase):
        def __getitem__(self, index):
            return X[index] + np.random.default_rng().random(), super().__getitem__(index)[1]

    fit(network(), data := Noisy().filled())
    fit(network(), data, epochs=2)
    data.correct(7)
    with pytest.raises(lockstep.TrainingError, match=r"sample 7 of the training data: it has changed"):
        fit(network(), data, epochs=2)


@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict, SimpleNamespace])
def test_a_label_counts_in_any_kind_of_sample(kind):
    assert (
        digests_of(kind(x=X[0], y=0))
        == digests_of(kind(x=X[0].clone(), y=0))
        != digests_of(kind(x=X[0], y=1))
    )


class Holding:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.parametrize("row", [dict, UserDict, SimpleNamespace, Holding])
@pytest.mark.parametrize("data", [lambda rows: rows[:10], lambda rows: Holding(cached_rows=rows)])
def test_a_label_counts_in_any_kind_of_row(row, data):
    def digest(changed):
        return data_digest(data([row(text="a", label=int(i == changed)) for i in range(100)]))

    assert digest(7) == digest(7) != digest(8)


def test_metrics_are_known_by_their_settings_and_by_the_users_modules(monkeypatch):
    settings, results = {"threshold": 0.5}, []
    monkeypatch.syspath_prepend(Path.cwd())
    Path("my_scores.py").write_text("def score(x): return x")
    module = importlib.import_module("my_scores")

    def metrics(outputs, _):
        results.append(module.score(outputs > settings["threshold"]))

    first = function_digest(metrics)
    metrics(1, None)
    assert function_digest(metrics) == first
    settings["threshold"] = 0.9
    assert (second := function_digest(metrics)) != first
    Path("my_scores.py").write_text("def score(x): return not x")
    importlib.reload(module)
    assert function_digest(metrics) != second


def test_a_data_set_that_caches_its_random_transform_resumes():
    class Caching(InDatabase):
        def __getitem__(self, index):
            cache = vars(self).setdefault("cache", {})
            return cache[index] if index in cache else cache.setdefault(index, super().__getitem__(index))

    fit(network(), data := Caching().filled())
    assert len(fit(network(), data, epochs=2).history) == 20


def test_a_call_that_changed_the_data_and_failed_goes_on_with_the_new_data():
    fit(network())
    Path("outage").touch()
    with pytest.raises(lockstep.TrainingError, match="sample 175"):
        fit(network(), Flaky(dies=False), epochs=2, allow_change="data")
    Path("outage").unlink()
    with pytest.raises(lockstep.TrainingError, match="training data"):
        fit(network(), epochs=2)
    assert len(fit(network(), Flaky(dies=False), epochs=2).history) == 20


def test_a_collator_that_mixes_by_a_generator_of_its_own_resumes():
    def mixing(items):
        x, y = torch.utils.data.default_collate(items)
        return (x + x[np.random.default_rng().permutation(len(x))]) / 2, y

    fit(network(), collate_fn=mixing)
    assert len(fit(network(), collate_fn=mixing, epochs=2).history) == 20


STAGING = """
import tempfile, numpy as np
class Files:
    def __init__(self):
        folder = tempfile.mkdtemp(dir=".")
        self.paths = [os.path.abspath(f"{folder}/{i}.npy") for i in range(40)]
        for i, path in enumerate(self.paths):
            np.save(path, np.full(4, i + (i == 8) * SHIFT, "f"))
    def __len__(self):
        return 40
    def __getitem__(self, i):
        return np.load(self.paths[i]), i % 2
def load():
    return dict(train=Files())
"""


def test_a_data_source_may_stage_the_same_files_again(new_run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(lockstep.__file__).parents[1]))
    flags = dict(datadir=None, image_size=None, num_classes=2, mode="train", python=sys.executable)
    run = new_run(data_source="source.py:load", **flags)
    Path("source.py").write_text("import os; SHIFT = 0" + STAGING)
    run.train().train(2, train_steps=21)
    Path("source.py").write_text("import os; SHIFT = 0.5" + STAGING)
    run.attempt(train_steps=22).expect(2, "sample 8", "has changed")


def test_other_evaluation_labels_in_a_database_are_evaluated_again():
    held_out = InDatabase().filled()
    before = fit(network(), eval_data=held_out).metrics["loss"]
    held_out.correct(3)
    assert fit(network(), eval_data=held_out).metrics["loss"] != before


def test_a_data_source_is_hashed_whole(new_run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(lockstep.__file__).parents[1]))
    text = (
        "import torch\ndef load():\n    y = torch.arange(200) % 2\n    y[7] = {}\n"
        "    return dict(train=torch.utils.data.TensorDataset(torch.ones(200, 4), y))\n"
    )
    flags = dict(datadir=None, image_size=None, num_classes=2, mode="train", python=sys.executable)
    run = new_run(data_source="source.py:load", **flags)
    Path("source.py").write_text(text.format(0))
    run.train().attempt(2).expect(0, "already finished")
    Path("source.py").write_text(text.format("0 + 1"))
    run.attempt().expect(2, "the training data has changed")


def replace_an_image(folder):
    put_images(folder / "train", "{name}/{number}.png")
    return folder / "train/bee/7.png", lambda path: path.write_bytes(noise_png(99))


def replace_pixels_in_a_shard(folder):
    put_shard(folder / "train.tar", shard_members())
    changed = [(name, noise_png(99) if name == "7.png" else content) for name, content in shard_members()]
    return folder / "train.tar", lambda path: put_shard(path, changed)


def change_a_row_of_a_large_array(folder):
    put_arrays(folder, x=np.zeros([4200, 4096], "f"), y=np.arange(4200) % 2)

    def change(path):
        np.load(path, "r+")[7, 7] = 1

    return folder / "x_train.npy", change


@pytest.mark.parametrize("make", [replace_an_image, replace_pixels_in_a_shard, change_a_row_of_a_large_array])
def test_changed_files_are_refused(make, new_run, tmp_path):
    path, change = make(tmp_path / "own")
    os.utime(path, (0, 0))
    is_array = path.suffix == ".npy"
    run = new_run(datadir=tmp_path / "own", mode="train", train_steps=2, image_size=None if is_array else 6)
    run.train().attempt(2).expect(0, "already finished")
    change(path)
    run.attempt().expect(2, "the training data has changed", "--allow_change data")
    run.train(train_steps=3, allow_change="data").train(train_steps=4)
