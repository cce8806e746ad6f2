"""--data_source: Python data under plain mpirun."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from harness import Run, assert_close, assert_identical, execute, flags_of, wait_for

TESTS = Path(__file__).parent


@pytest.fixture
def source_run(new_run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS.parent / "python"))
    usual = dict(
        datadir=None, image_size=None, num_classes=3, hidden_sizes=4, train_steps=6, python=sys.executable
    )
    return lambda name, **flags: new_run(**usual | {"data_source": f"{TESTS}/python_data.py:{name}"} | flags)


def test_samples_and_their_noise_depend_on_seed_epoch_and_index_alone(source_run):
    run = source_run("noisy", num_workers=0, shuffle=False)
    read = run.record()
    first, second = read("train-inputs", 0, 5).view(2, 37, 5)
    assert torch.equal(first[:, :2], second[:, :2])
    assert len(torch.cat([first, second])[:, 2:].unique()) == 2 * 37 * 3
    evaluated = read("eval-inputs", 0, 5).view(2, 20, 5)
    assert torch.equal(evaluated[0], evaluated[1])

    other = source_run("noisy", shuffle=False).train(3, train_steps=2, num_workers=2).train(2, num_workers=3)
    assert_close(other.weights(), run.weights())
    read = source_run("noisy", shuffle=False, seed=2, train_steps=3).record()
    assert not torch.equal(read("train-inputs", 0, 5), first)
    assert torch.equal(read("eval-inputs", 0, 5), evaluated[0])


def test_a_collate_fn_gets_whole_micro_batches(source_run):
    run = source_run(
        "numbered_by_micro_batch",
        mode="train",
        global_batch_size=35,
        batch_size=18,
        train_steps=2,
        num_workers=2,
    )
    assert [batch[0][:, 1].tolist() for batch in run.batches()] == [[18] * 18 + [17] * 17, [2, 2]]


@pytest.mark.parametrize(
    ("fault", "code", "cause", "traced"),
    [
        ("raise", 2, "sample 11 of the training data raised KeyError: 'no such photo'", True),
        ("hang", 69, "has hung for 3 s in sample 11 of the training data", True),
        ("crash", 69, "was killed by SIGSEGV in sample 11", True),
        ("kill", 69, "was killed by SIGKILL (as when memory runs out) in sample 11", False),
        ("exit", 69, "exited with code 7 in sample 11", False),
        ("kill the supervisor", 69, "was killed by signal 9", False),
    ],
)
def test_a_fault_is_named_and_leaves_no_process(fault, code, cause, traced, source_run):
    with source_run("faulty", shuffle=False, collective_timeout=4, num_workers=2).start(
        2, {"FAULT": fault}
    ) as job:
        result = job.finish().expect(code, "rank 1", cause)
        assert ("in __getitem__" in result.err) == traced
        wait_for(lambda: not job.members(), 10)


def test_a_killed_rank_takes_its_data_processes_along(source_run):
    run = source_run("faulty", shuffle=False, global_batch_size=4, num_workers=2)
    with run.start(env={"FAULT": "hang"}) as job:
        wait_for(lambda: len(job.members()) == 5)  # the rank, the supervisor, two workers and their sleep
        job.process.kill()
        wait_for(lambda: not job.members(), 10)


def test_a_signal_to_every_process_of_a_job_saves_and_stops(source_run):
    run = source_run("noisy", train_steps=60)
    with run.start(env={"TEST_SLEEP": 0.05}) as job:
        wait_for(lambda: run.lines("train"))
        for pid in job.members():
            os.kill(pid, signal.SIGTERM)
        job.finish().expect(75)
    assert_identical(run.train(), source_run("noisy", train_steps=60).train())


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("missing", {}, ["has no function 'missing'"]),
        ("Points", {}, ["expected (train, eval)", "not a Points"]),
        ("plain", dict(num_classes=2), ["has the target 2, but the model's classes are 0 to 1"]),
        ("plain", dict(flip=True), ["--flip has no effect on this data"]),
        ("plain", dict(datadir="photos"), ["--datadir has no effect with --data_source"]),
        ("plain", dict(python="false"), ["false exited with code 1 before it had loaded"]),
        ("numbered_by_micro_batch", {}, ["no evaluation data", "--validation_fraction"]),
    ],
)
def test_what_does_not_fit_is_refused(name, flags, words, source_run):
    source_run(name, **flags).attempt().expect(2, *words)


def test_noise_that_no_seed_reaches_is_warned_of(source_run):
    source_run("with_a_generator_of_its_own", mode="train").attempt(2).expect(0, "differs each time")


def test_a_run_folder_runs_no_code_by_itself(source_run):
    run = source_run("plain").train()
    Run(run.folder, mode="eval").attempt().expect(2, "give --data_source again")
    given = {name: run.options[name] for name in ("data_source", "python")}
    losses = Run(run.folder, mode="eval", **given).train().column("loss", "eval")
    assert losses[-1] == losses[-2]


def test_a_small_dev_shm_is_no_obstacle(source_run, unless):
    unless(execute(["unshare", "--mount", "true"]).code == 0, "a mount namespace (root)")
    run = source_run(
        "of_megabytes", mode="train", hidden_sizes=1, lr=1e-12, loss_upper_bound=1e30, train_steps=2
    )
    script = 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"'
    execute(["unshare", "--mount", "sh", "-c", script, "sh", "trainer", *flags_of(run.options)]).expect(0)
    assert run.column("step") == [1, 2]
