"""Survivors on GPUs, as the double shows them. tests/test_survivors.py checks the numbers on a CPU."""

import os
import re
import signal
import time

import pytest

from gpu.gpus import CAPTURED
from harness import Job, wait_for

FLAGS = dict(model="normalised_mlp", dtype="float32", ema_decay=0.9, drop_last=True, mode="train",
             train_steps=10**6, checkpoint_interval=10**6, checksum_interval=10**6,
             collective_timeout=3)  # fmt: skip


def lose_a_rank(gpu, run, number=signal.SIGKILL, env=None):
    """Returns the job's result, and the survivor's log."""
    (logs := gpu.folder / "logs").mkdir()
    variables = {"DOUBLE_LOG": logs} | (env or {})
    with Job(
        ["trainrun", "-np", 2, "--oversubscribe", *gpu.command(run.command(device="cuda"))], variables
    ) as job:
        wait_for(lambda: len(run.lines("train")) > 8)
        os.kill(job.pid_of(1), number)
        return job.finish().expect(69, "rank 1 on"), gpu.logs()[0]


@pytest.mark.parametrize(
    ("number", "flags", "env"),
    [
        (signal.SIGKILL, dict(steps_in_flight=3), {}),
        (signal.SIGSTOP, dict(steps_in_flight=3, cuda_graphs=False), {}),
        (signal.SIGKILL, dict(cuda_graphs=False), {"TEST_SYNC": "forward"}),
    ],
    ids=["replaying", "frozen", "waiting within CUDA"],
)
def test_a_survivor_saves_the_last_step_whose_collectives_succeeded(number, flags, env, gpu, new_run):
    run = new_run(**FLAGS | flags)
    result, log = lose_a_rank(gpu, run, number, env)
    assert (CAPTURED in result.out) == flags.get("cuda_graphs", True)
    applied = log.count("verdict applied")
    # All that was queued behind the abort found its flag set, and so changed nothing.
    assert log.starting("verdict")[applied:] == log.after("abort").starting("verdict") != []
    assert f"rank 0 has saved step {applied}," in result.err
    assert [path.name for path in run.checkpoints()] == [f"step-{applied:08}"]
    gpu.attempt(run, 2, train_steps=applied + 2).expect(0, f"resuming from step {applied},")
    assert run.column("step") == list(range(1, applied + 3))


def test_a_survivor_that_nccl_tells_first_leaves_the_abort_to_the_saver(gpu, new_run, tmp_path):
    """Its abort would end the saver's collective with garbage, before the saver's flag is set."""
    run, trigger = new_run(**FLAGS), tmp_path / "trigger"
    (logs := tmp_path / "logs").mkdir()
    variables = {"DOUBLE_LOG": logs, "DOUBLE_REMOTE_ERROR": trigger, "DOUBLE_FAIL_RANK": 1}
    with Job(
        ["trainrun", "-np", 3, "--oversubscribe", *gpu.command(run.command(device="cuda"))], variables
    ) as job:
        wait_for(lambda: len(run.lines("train")) > 8)
        os.kill(lost := job.pid_of(2), signal.SIGSTOP)
        trigger.touch()
        time.sleep(0.5)
        os.kill(lost, signal.SIGKILL)
        assert "rank 0 has saved step" in job.finish().expect(69, "rank 2 on").err
    assert [log.count("abort") for log in gpu.logs()] == [1, 0, 0]


@pytest.mark.parametrize("flags", [dict(shard_update="on"), dict(optimizer="muon")], ids=["sharded", "muon"])
def test_an_update_with_an_exchange_in_it_is_not_saved(flags, gpu, new_run):
    run = new_run(**FLAGS | flags)
    assert re.search("the survivors can't save.*in the middle of an update", lose_a_rank(gpu, run)[0].err)
    assert run.checkpoints() == []
