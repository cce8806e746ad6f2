"""After a rank is lost, a survivor saves the last finished step."""

import json
import os
import re
import signal

import pytest

from harness import Job, assert_close, assert_same_run, execute, wait_for

# BatchNorm's statistics change in forward, so an unfinished step has to be undone.
FLAGS = dict(model="normalised_mlp", dtype="float32", optimizer="adam", momentum=None, lr=1e-3, ema_decay=0.9,
             drop_last=True, train_steps=9, checkpoint_interval=100, collective_timeout=2)  # fmt: skip


def under(launcher, run, ranks, env, *options):
    return [launcher, "-np", ranks, "--oversubscribe", *options, *run.command(env=env)]


def saved_steps(run):
    return [int(path.name.removeprefix("step-")) for path in run.checkpoints()]


@pytest.mark.parametrize(
    ("launcher", "rank", "where", "flags", "step"),
    [
        ("trainrun", 1, "forward", {}, 4),
        ("trainrun", 0, "forward", dict(shard_update="on", clip_norm=0.1), 4),
        (
            "trainrun",
            2,
            "forward",
            dict(steps_in_flight=3, lr=[1e-3, 1e-2], fusion="on"),
            2,
        ),  # a pass a member
        ("trainrun", 0, "update", dict(freeze="fc1", save_frozen=False), 5),
        ("trainrun", 0, "update", dict(train_steps=5, mode="train", checkpoint_interval=2), 5),
        ("trainrun", 0, "forward", dict(train_steps=4), 4),  # in the last evaluation
        ("mpirun", 0, "forward", {}, 4),
    ],
)
def test_the_run_goes_on_from_the_last_finished_step(launcher, rank, where, flags, step, new_run):
    run, env = new_run(**FLAGS | flags), {"TEST_KILL": where, "TEST_KILL_RANK": rank}
    result = execute(under(launcher, run, 3, env), env=env)
    assert result.errors[0].startswith(f"error: rank {rank} on ")
    # Rank 0 starts to write the last step before it evaluates, and that write may end before the rank does.
    savers = [f"rank {int(rank == 0)} has saved"]
    if flags.get("train_steps") == step and where == "forward":
        savers.append("a checkpoint already has")
    assert any(f"{saver} step {step}," in result.err for saver in savers), result.err
    assert saved_steps(run)[-1] == step
    assert any((run.folder / "export/latest").glob("model*"))
    calm = new_run(**FLAGS | flags).train(3)
    assert_same_run(run.train(3), calm)
    member = 0 if "fusion" in flags else None
    assert_close(run.weights(member), calm.weights(member), 0)
    assert sorted(os.listdir(run.folder / "checkpoints")) == [path.name for path in run.checkpoints()]


@pytest.mark.parametrize(("number", "rank"), [(signal.SIGKILL, 0), (signal.SIGSEGV, 1), (signal.SIGSTOP, 0)])
def test_trainrun_waits_for_a_slow_save(number, rank, new_run):
    run = new_run(**FLAGS | dict(train_steps=10**6, checkpoint_interval=10**6, mode="train"))
    env = {"TEST_SLEEP": 0.02, "TEST_SLOW_SYNC": 7 if number == signal.SIGSTOP else 1.5}
    with Job(under("trainrun", run, 3, env), env) as job:
        wait_for(lambda: len(run.lines("train")) > 2)
        os.kill(job.pid_of(rank), number)
        result = job.finish().expect(
            69, "does not answer" if number == signal.SIGSTOP else f"died of signal {number}"
        )
        wait_for(lambda: not job.members(), 5)
    assert saved_steps(run) == [int(re.search(r"step (\d+):", result.errors[0])[1])]


@pytest.mark.parametrize("flags", [dict(clip_norm=0.1), dict(lr=[1e-3, 1e-2], fusion="off", ema_warmup=True)])
def test_an_update_behind_an_aborted_collective_changes_nothing(flags, new_run):
    """The survivor's fifth step runs to its end on garbage, as what a GPU has queued does."""
    flags = FLAGS | dict(dtype="float64", steps_in_flight=2, all_reduce_alg="mpi") | flags
    run, env = new_run(**flags), {"TEST_KILL": "forward", "TEST_KILL_RANK": 1, "TEST_QUEUE": 1}
    result = execute(under("trainrun", run, 2, env), env=env).expect(69)
    assert f"rank 0 has saved step {2 if 'fusion' in flags else 4}," in result.err
    assert_same_run(run.train(2), new_run(**flags).train(2))


def test_a_half_applied_update_is_never_saved(new_run):
    flags = FLAGS | dict(shard_update="on", checkpoint_interval=3)
    run, env = new_run(**flags), {"TEST_KILL": "update", "TEST_KILL_RANK": 1}
    result = execute(under("trainrun", run, 2, env), env=env).expect(69)
    assert "from its last checkpoint: the rank was lost in the middle of an update" in result.err
    assert saved_steps(run) == [3]
    assert_same_run(run.train(2), new_run(**flags).train(2))


def test_a_shard_that_died_with_its_rank_is_not_made_up(new_run):
    run = new_run(**FLAGS, shard_update="on", all_reduce_alg="mpi")
    env = {"TEST_KILL": "forward", "TEST_KILL_RANK": 1}
    result = execute(under("trainrun", run, 2, env), env=env).expect(69)
    assert "from its last checkpoint: the lost rank had a shard of the optimizer's state" in result.err
    assert saved_steps(run) == []


def test_another_rank_saves_for_a_first_rank_that_is_stuck(new_run):
    run = new_run(**FLAGS | dict(validation_interval=100, train_steps=10**6, checkpoint_interval=10**6))
    env = {"TEST_KILL": "stall", "TEST_KILL_RANK": 0}
    result = execute(under("trainrun", run, 2, env), env=env).expect(69, "rank 0 on", "'forward'")
    assert "rank 1 has saved step 4," in result.err


def test_a_job_that_gets_on_restarts_at_once_however_often_it_loses_a_rank(new_run):
    run, env = (
        new_run(**FLAGS | dict(train_steps=14, mode="train")),
        {"TEST_KILL": "forward", "TEST_KILL_RANK": 1},
    )
    result = execute(under("trainrun", run, 2, env, "--max-restarts", 3, "--backoff", 60), env=env).expect(0)
    assert re.findall(r"restart \d of 3 in (\d+) s", result.err) == ["0"] * 3
    assert run.column("step") == list(range(1, 15))


def test_a_job_ends_when_all_its_ranks_are_killed(new_run):
    run, env = new_run(train_steps=10**6), {"TEST_SLEEP": 0.02}
    with Job(under("trainrun", run, 2, env), env) as job:
        wait_for(lambda: run.lines("train"))
        for pid in [job.pid_of(rank) for rank in (0, 1)]:
            os.kill(pid, signal.SIGKILL)
        assert job.finish(10).code == 69
        wait_for(lambda: not job.members(), 5)


def test_a_run_saves_every_ten_minutes_by_default(new_run):
    assert "checkpoint_seconds: 600" in new_run().attempt(print_config=True).expect(0).out


def test_a_job_is_resized_when_asked(new_run):
    flags = dict(virtual_ranks=3, dtype="float32", train_steps=10**6)
    run, env = new_run(**flags), {"TEST_SLEEP": 0.01}
    with Job(under("trainrun", run, 1, env), env) as job:
        wait_for(lambda: run.lines("train"))
        for asked, code, ranks in (
            ([], 0, 1),
            ([2], 0, 2),
            ([2], 0, 2),
            ([8], 2, 2),
            ([3], 0, 3),
            ([], 0, 1),
        ):
            execute(["trainrun", "resize", run.folder, *asked], timeout=15).expect(
                code, f"running on {ranks} rank"
            )
            assert len(json.loads((run.folder / "cluster.json").read_text())["ranks"]) == ranks
        execute(["trainrun", "stop", run.folder]).expect(0)
        job.finish().expect(75, "has work for 3 ranks", "going from 2 to 3 ranks")
    steps = saved_steps(run)[-1] + 1
    assert_same_run(run.train(train_steps=steps), new_run(**flags).train(train_steps=steps))


def test_a_size_that_the_trainer_refuses_does_not_end_the_job(new_run):
    run, env = new_run(distribution_strategy="one_device", train_steps=10**6), {"TEST_SLEEP": 0.01}
    with Job(under("trainrun", run, 1, env), env) as job:
        wait_for(lambda: run.lines("train"))
        execute(["trainrun", "resize", run.folder, 2], timeout=30).expect(2, "running on 1 rank, not 2")
        execute(["trainrun", "stop", run.folder]).expect(0)
        job.finish().expect(75, "takes one rank, not 2", "goes on as it was")


def test_a_resize_does_not_wait_for_a_job_that_has_ended_meanwhile(new_run):
    run, env = new_run(train_steps=10**6), {"TEST_SLEEP": 1}
    with Job(under("trainrun", run, 1, env), env) as job:
        wait_for(lambda: run.lines("train"))
        with Job(["trainrun", "resize", run.folder, 2]) as resize:
            wait_for(lambda: b"going from 1 to 2 ranks" in os.pread(job.files[0].fileno(), 1 << 16, 0))
            job.process.terminate()
            resize.finish(timeout=30).expect(69, "the job is not running")


def test_a_refused_hostfile_counts_once_the_ranks_fit_it(new_run, tmp_path):
    (hosts := tmp_path / "hosts").write_text("localhost:2")
    run, env = new_run(train_steps=10**6), {"TEST_SLEEP": 0.01}
    with Job(["trainrun", "-np", 2, "--hostfile", hosts, *run.command(env=env)], env) as job:
        wait_for(lambda: run.lines("train"))
        hosts.write_text("localhost:1")
        for ranks, code in ((3, 2), (1, 0), (2, 2)):
            execute(["trainrun", "resize", run.folder, ranks], timeout=30).expect(code)
        execute(["trainrun", "stop", run.folder]).expect(0)
        job.finish().expect(75, "-np 2 needs more than the 1 slot")


def test_slots_beyond_the_virtual_ranks_stay_free_unless_np_asks_for_them(new_run):
    command = new_run(virtual_ranks=2, train_steps=1).command()
    execute(["trainrun", "-H", "localhost:3", "-np", 3, *command]).expect(2, "at most 2 ranks, not 3")
    execute(["trainrun", "-H", "localhost:3", *command]).expect(0, "; 2 ranks over")


def test_only_trainrun_resizes(new_run):
    run = new_run(train_steps=10**6)
    with run.start():
        wait_for(lambda: run.lines("train"))
        execute(["trainrun", "resize", run.folder, 2]).expect(2, "only a job under trainrun")
