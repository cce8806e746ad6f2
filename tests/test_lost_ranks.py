"""Ranks that freeze, die, stall or never come, and disks that fill."""

import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from bench import chaos
from harness import Job, assert_identical, execute, mpirun, wait_for, write_images

SLOW = {"TEST_SLEEP": 0.02}
HOST = socket.gethostname()


@pytest.mark.parametrize(
    ("launcher", "number", "rank"),
    [
        ("mpirun", signal.SIGSTOP, 1),
        ("mpirun", signal.SIGSTOP, 0),
        ("trainrun", signal.SIGSTOP, 2),
        ("trainrun", signal.SIGKILL, 1),
    ],
)
def test_the_first_line_names_the_lost_rank(launcher, number, rank, new_run):
    run = new_run(train_steps=10**6, collective_timeout=3)
    with Job([launcher, "-np", 3, "--oversubscribe", *run.command(env=SLOW)], SLOW) as job:
        wait_for(lambda: run.lines("train"))
        os.kill(job.pid_of(rank), number)
        result = job.finish(3 + 5).expect(69, "last collective: #")
        assert result.err.startswith(f"error: rank {rank} on {HOST}, step ")
        wait_for(lambda: not job.members(), 5)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_rank_that_answers_but_is_stuck_is_named_with_its_phase(ranks, new_run):
    result = new_run(collective_timeout=2).attempt(ranks, {"TEST_SLEEP": 600, "TEST_SLEEP_RANK": ranks - 1})
    result.expect(69, f"rank {ranks - 1} on {HOST}, step 0", "'forward'")


def test_a_rank_that_never_joins_is_listed(new_run):
    late = ["sh", "-c", '[ "$OMPI_COMM_WORLD_RANK" != 1 ] || sleep 600; exec "$0" "$@"']
    execute(mpirun(3, [*late, *new_run(collective_timeout=3).command()]), 30).expect(
        69, f"never arrived on {HOST}: rank 1"
    )


def test_a_suspended_job_goes_on(new_run):
    run = new_run(train_steps=100, collective_timeout=2)
    with run.start(2, SLOW) as job:
        wait_for(lambda: run.lines("train"))
        pids = [job.pid_of(rank) for rank in (0, 1)]
        for number, pause in ((signal.SIGSTOP, 7), (signal.SIGCONT, 0)):
            for pid in pids:
                os.kill(pid, number)
            time.sleep(pause)
        job.finish().expect(0)


def test_a_long_evaluation_is_not_a_stall(new_run, tmp_path):
    write_images(tmp_path / "data", test=40)
    new_run(train_steps=1, batch_size=1, global_batch_size=2, collective_timeout=2).train(
        2, {"TEST_SLEEP": 0.35, "TEST_SLEEP_RANK": 1}
    )


@pytest.mark.parametrize("virtual_ranks", [0, 2])
def test_a_long_backward_is_not_a_stall(virtual_ranks, new_run):
    run = new_run(model="slow_backward", virtual_ranks=virtual_ranks, train_steps=1, collective_timeout=2)
    assert run.train(2, {"TEST_SLEEP": 0}).column("step") == [1]


def test_a_long_save_is_not_a_stall_and_a_stop_waits_for_it(new_run, tmp_path):
    run = new_run(train_steps=10**6, checkpoint_interval=10**6, collective_timeout=2, mode="train")
    env = SLOW | {"TEST_SLOW_SYNC": 7}
    with Job(["trainrun", "-np", 2, "--oversubscribe", *run.command(env=env)], env) as job:
        wait_for(lambda: run.lines("train"))
        began = time.monotonic()
        job.process.terminate()
        job.finish().expect(75)
    assert time.monotonic() - began > 7, "the save was not slow"
    assert len(run.checkpoints()) == 1


def test_a_save_that_outlasts_the_io_timeout_ends_the_job(new_run):
    run = new_run(train_steps=1, collective_timeout=2, io_timeout=2, mode="train")
    run.attempt(1, {"TEST_SLOW_SYNC": 600}, timeout=30).expect(69, "rank 0", "checkpoint")


def test_an_interface_that_is_not_there_is_refused_with_those_that_are(new_run):
    new_run(network_interface="absent0").attempt().expect(2, "no interface 'absent0'", "; it has")


def test_a_full_disk_is_loud_and_keeps_what_was_there(new_run, unless, tmp_path):
    (tmp_path / "disk").mkdir()
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1500k", "none", tmp_path / "disk"], capture_output=True
    )
    unless(mounted.returncode == 0, "the right to mount a small file system")
    try:
        run = new_run()
        run.folder = run.options["model_dir"] = tmp_path / "disk/run"
        run.attempt(2).expect(1, "the checkpoint of step 14 failed", "No space left on device")
        assert [path.name for path in (run.folder / "checkpoints").iterdir()] == ["step-00000007"]
        subprocess.run(["mount", "-o", "remount,size=10m", tmp_path / "disk"], check=True)
        assert_identical(run.train(2), new_run().train(2))
    finally:
        subprocess.run(["umount", "--lazy", tmp_path / "disk"], check=True)


def test_a_small_shared_memory_is_enough(new_run, unless):
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "-"]
    unless(execute([*small, "true"]).code == 0, "the right to mount a small file system")
    execute([*small, *new_run(hidden_sizes=[4096, 4096], train_steps=2, momentum=0).command(2)]).expect(
        0, "finished"
    )


@pytest.mark.parametrize("on_streams", [False, pytest.param(True, marks=pytest.mark.large)])
def test_chaos(on_streams, tmp_path, monkeypatch):
    root = Path(__file__).parents[1]
    monkeypatch.setenv("PYTHONPATH", f"{root}:{root / 'python'}")
    dealt = chaos.survive(tmp_path, faults=len(chaos.FAULTS), seed=1, on_streams=on_streams)
    assert (dealt.rank_counts.total(), dealt.steps_lost.total()) == (len(chaos.FAULTS), 3)


def test_a_trainer_of_another_name_gets_the_same_exit_codes(new_run, tmp_path):
    (tmp_path / "waves").symlink_to(shutil.which("trainer"))
    run = new_run(train_steps=10**6)
    with Job(["trainrun", "-np", 1, tmp_path / "waves", *run.command()[1:]]) as job:
        wait_for(lambda: run.lines("train"))
        os.kill(job.pid_of(0), signal.SIGKILL)
        result = job.finish()
    assert result.code == 69
    assert "lockstep {" not in result.err


def test_a_scripts_words_and_exit_code_are_its_own_though_it_runs_a_trainer(new_run):
    script = """"$@"; echo 'rank 0; last collective: #1' >&2; sleep 0.5; kill -KILL $$"""
    result = execute(["trainrun", "-np", 1, "sh", "-c", script, "-", *new_run(train_steps=1).command()])
    assert result.code == 128 + signal.SIGKILL
    assert "last collective" in result.err


@pytest.mark.parametrize("lines", [dict(mode="train"), dict(log_steps=10**6, validation_interval=1)])
def test_another_rank_reports_a_first_rank_that_is_stuck_on_its_log(lines, new_run):
    run = new_run(train_steps=10**6, collective_timeout=2, **lines)
    (run.folder / "logs").mkdir(parents=True)
    os.mkfifo(run.folder / "logs/trainer.log")
    never_read = os.open(run.folder / "logs/trainer.log", os.O_RDONLY | os.O_NONBLOCK)
    try:
        run.attempt(2).expect(69, f"rank 0 on {HOST}", "no progress")
    finally:
        os.close(never_read)
