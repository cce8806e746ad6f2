"""Streams: the same batches on any number of ranks, across a resume and after a fault."""

import json
import math
import sys
from pathlib import Path

import datasets
import pytest
import stream_loop
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import lockstep
from harness import assert_close, execute
from python_data import CLASSES, FEATURES, Points

VARIABLES = {"PYTHONPATH": Path(lockstep.__file__).parents[1], "HF_HUB_OFFLINE": 1}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(ranks, *jobs):
    command = [
        "trainrun",
        "-np",
        ranks,
        "--oversubscribe",
        sys.executable,
        stream_loop.__file__,
        json.dumps(jobs),
    ]
    return execute(command, env=VARIABLES)


def steps_of(folder):
    """Returns each step's epoch and micro-batches. Every step must have been taken once."""
    lines = [json.loads(line) for line in Path(f"{folder}.jsonl").read_text().splitlines()]
    assert [line[0] for line in lines] == list(range(len(lines)))
    return [line[1:] for line in lines]


def samples_of(folder, epoch=0):
    return [row for at, batches in steps_of(folder) for batch in batches for row in batch if at == epoch]


def firsts(folder, epoch=0):
    return [row[0] for row in samples_of(folder, epoch)]


def test_batches_are_the_same_on_any_count_across_resumes_and_no_sample_is_lost_or_repeated():
    for place, size in enumerate((40, 3, 17)):
        part = datasets.Dataset.from_dict({"number": range(100 * place, 100 * place + size)})
        part.to_parquet(f"part-{place}.parquet")
        part.to_json(f"part-{place}.json")
    jobs = {
        "shards": dict(name="shards", options=dict(seed=1), epochs=2, streams=4),
        "shuffled": dict(name="shards", options=dict(seed=1), epochs=2, shuffle_buffer=5),
        "unaware": dict(name="unaware", epochs=2, streams=4),
        "mixed": dict(name="mixed", train_steps=40),
        "both": dict(name="mixed with unaware", epochs=1),
        "parquet": dict(name="parquet", epochs=2, streams=2, shuffle_buffer=4),
        "skipping": dict(name="skipping", epochs=1),
        "json": dict(name="shuffled json", epochs=1, streams=3),
    }
    run(1, *(job | dict(model_dir=name) for name, job in jobs.items())).expect(0, "read as 1 stream, since")
    for ranks, step in ((2, 2), (4, 7), (3, None)):
        result = run(
            ranks,
            *(
                job | dict(model_dir=f"{name}2", leave_at=step, num_workers=ranks)
                for name, job in jobs.items()
            ),
        )
        assert "has not brought" not in result.expect(0).err
    for name in jobs:
        assert steps_of(f"{name}2") == steps_of(name), name

    kept = [[number for number in shard if number % 7] for shard in stream_loop.SHARDS]
    paired = sorted(number for shard in kept for number in shard[: len(shard) // 2 * 2])
    for epoch in range(2):
        assert sorted(number for row in samples_of("shuffled", epoch) for number in row[:2]) == paired
        assert firsts("unaware", epoch) == list(range(1000, 1030))
    assert firsts("shuffled", 0) != firsts("shuffled", 1)
    assert len({row[2] for epoch in range(2) for row in samples_of("shards", epoch)}) > 40
    assert [len(batches) for epoch, batches in steps_of("shards") if epoch == 0][:-1] == [3] * 4
    assert sorted(number for number in firsts("both") if number >= 1000) == list(range(1000, 1030))
    assert firsts("mixed").count(-1) == pytest.approx(60, abs=6)
    numbers = [*range(40), *range(100, 103), *range(200, 217)]
    assert sorted(firsts("parquet", 1)) == [number for number in numbers if number % 5]
    assert firsts("skipping") == numbers[9:]
    assert sorted(firsts("json")) == numbers != firsts("json")


def test_a_resume_reads_nothing_twice_from_a_state_dict_and_starts_over_from_a_wrong_one():
    jobs = [
        dict(name="counted", model_dir=name, options=dict(forgets=forgets), streams=3, train_steps=300)
        for name, forgets in (("right", 0), ("wrong", 100))
    ]
    run(2, *(job | dict(leave_at=290) for job in jobs)).expect(0)
    Path("right.reads").unlink()
    run(1, *jobs).expect(0, "load_state_dict() has not brought stream 0 back")
    assert min(map(int, Path("right.reads").read_text().split())) > 6 * 250
    assert sorted(firsts("right")) == sorted(firsts("wrong")) == list(range(1800))


def test_no_sample_repeats_after_a_smaller_batch_an_unseeded_shuffle_or_a_rare_forgetful_source():
    smaller = dict(name="counted", model_dir="smaller", streams=3, shuffle_buffer=4, train_steps=20)
    unseeded = dict(name="shards", model_dir="unseeded", epochs=1)
    rare = dict(name="mixed with forgetful", model_dir="rare", streams=1, train_steps=150)
    run(2, smaller | dict(leave_at=7), unseeded | dict(leave_at=2), rare | dict(leave_at=100)).expect(0)
    run(3, smaller | dict(batch_size=1, allow_change="batch_size"), unseeded, rare).expect(0)
    assert sorted(firsts("smaller")) == list(range(120))
    assert len(set(firsts("unseeded"))) == len(firsts("unseeded")) > 20
    assert [number for number in firsts("rare") if number >= 0] == list(range(9))


def test_a_failed_read_is_tried_again_and_a_lost_rank_costs_no_sample():
    job = dict(name="counted", model_dir="run", streams=3, train_steps=40, options=dict(fails_at=100))
    assert run(3, job | dict(kill_at=30, collective_timeout=3)).code != 0
    assert Path("failed").exists()
    run(2, job).expect(0, "resuming from step 30")
    assert sorted(firsts("run")) == list(range(240))


def test_a_read_that_keeps_failing_saves_and_names_its_stream():
    job = dict(name="counted", model_dir="run", streams=3, train_steps=40, collective_timeout=4)
    failing = job | dict(options=dict(fails_at=100, always=True))
    run(2, failing).expect(2, "stream 1 of the training data raised OSError: the server has gone away")
    run(1, job).expect(0, "resuming from step 15")
    assert sorted(firsts("run")) == list(range(240))


class Strided(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        info = get_worker_info()
        return (self.data[index] for index in range(info.id, len(self.data), info.num_workers))


def test_fit_trains_on_the_batches_that_a_dataloader_makes_of_a_stream_and_evaluates_on_one():
    model, loader = nn.Linear(FEATURES, CLASSES).double(), DataLoader(Strided(Points()), 5, num_workers=2)
    expected = nn.Linear(FEATURES, CLASSES).double()
    expected.load_state_dict(model.state_dict())
    for x, y in [*loader, *loader]:
        expected.zero_grad()
        F.cross_entropy(expected(x), y).backward()
        torch.optim.SGD(expected.parameters(), 0.1).step()
    test = Points(9)
    run = lockstep.fit(model, loader, Strided(test), lr=0.1, epochs=2, nproc=2)
    assert_close(model.state_dict(), expected.state_dict())
    assert run.metrics["loss"] == pytest.approx(F.cross_entropy(model(test.x), test.y).item())


def test_a_worker_init_fn_that_only_seeds_does_not_make_a_source_look_cut():
    class Shuffled(IterableDataset):
        def __iter__(self):
            return (Points()[index] for index in torch.randperm(37))

    loader = DataLoader(Shuffled(), 8, num_workers=2, worker_init_fn=torch.manual_seed)
    assert lockstep.fit(nn.Linear(FEATURES, CLASSES).double(), loader, epochs=1).history[-1]["step"] == 5


def test_train_tokens_ends_the_run_and_its_schedule_at_that_many_labels():
    data = Strided([(torch.zeros(3).long(), torch.tensor([1, -100, 2]))] * 50)
    settings = dict(
        loss=lambda scores, labels: F.cross_entropy(scores.mT, labels), global_batch_size=2, lr=1, log_steps=1
    )
    run = lockstep.fit(
        nn.Embedding(1, 3), data, train_tokens=239, streams=1, lr_scheduler_type="cosine", **settings
    )
    assert [line["tokens"] for line in run.history] == list(range(4, 244, 4))
    assert [line["lr"] for line in run.history] == pytest.approx(
        [(1 + math.cos(math.pi * step / 60)) / 2 for step in range(60)]
    )


@pytest.mark.parametrize(
    ("data", "settings", "words"),
    [
        (Points(), dict(lr_scheduler_type="cosine"), "needs the length of the run"),
        (Points(), dict(validation_fraction=0.1), "needs data with an index"),
        (Points(), dict(global_batch_size=5, batch_size=2), "a multiple of batch_size"),
        (Points(), dict(engine="graph"), "the data is a stream"),
        (Points(), dict(train_tokens=9, loss=lambda output, _: output.mean()), "the loss has neither"),
        ([], {}, "has no samples in epoch 0"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(data, settings, words):
    with pytest.raises(lockstep.TrainingError, match=words):
        lockstep.fit(nn.Linear(FEATURES, CLASSES).double(), Strided(data), **settings)


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, math.nan]])
def test_mix_refuses_wrong_weights(weights):
    with pytest.raises(lockstep.TrainingError, match="needs 2 weights"):
        lockstep.mix([[1], [2]], weights)
