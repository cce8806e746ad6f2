import csv
import os
import resource
import shlex
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import Run, execute


def test_every_file_shows_each_step_once_after_a_resume(new_run):
    run = new_run(checkpoint_interval=4, max_to_keep=0).train(2)
    losses = run.column("loss")
    for lost in run.checkpoints()[2:]:  # as if it had been killed before it could save them
        lost.rename(lost.parent / f"lost-{lost.name}")
    with (run.folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"event": "tra')
    run.attempt(2).expect(0, "resuming from step 8", "epoch 2  step 20/20", "overall", "test loss", "/101")

    assert run.column("step") == list(range(1, 21))
    assert run.column("loss") == losses
    assert run.column("epoch") == [0] * 7 + [1] * 7 + [2] * 6
    assert list(run.lines("train")[0]) == ["event", "step", "epoch", "loss", "lr", "rate", "time"]
    assert list(run.lines("eval")[0]) == [
        "event",
        "step",
        "loss",
        "count",
        "correct",
        "accuracy",
        "top5_accuracy",
        "time",
    ]
    assert run.column("step", "eval") == [7, 14, 20]
    assert run.column("time")[-1] == pytest.approx(time.time(), abs=600)

    events = EventAccumulator(str(run.folder / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.value for event in events.Scalars("Loss/train")] == pytest.approx(losses)
    assert [event.value for event in events.Scalars("Accuracy/test")] == pytest.approx(
        run.column("accuracy", "eval")
    )

    with (run.folder / "timing.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row[""], row["epoch"], row["num_samples"]) for row in rows] == [
        ("0", "0", "101"),
        ("1", "1", "85"),
        ("2", "2", "96"),
    ]
    assert all(float(row["epoch_start"]) < float(row["epoch_stop"]) for row in rows)
    assert "resuming from step 8" in (run.folder / "logs/trainer.log").read_text()


def test_the_progress_bar_is_for_terminals_only(new_run):
    def on_a_terminal(line):
        return execute(
            ["python", "-c", "import pty, sys; pty.spawn(['sh', '-c', sys.argv[1]])", line],
            env={"TERM": "xterm"},
        ).out

    assert " left" in on_a_terminal(shlex.join(new_run().command(2)))
    piped = on_a_terminal(shlex.join(new_run().command(2)) + " | cat")
    assert "finished at step 20" in piped
    assert "\033" not in piped


def test_the_demo_learns_and_a_missed_target_exits_21_every_time(tmp_path):
    run = Run(tmp_path / "run", train_steps=40)
    run.attempt(2, target_accuracy=90).expect(0)
    run.attempt(2, target_accuracy=90).expect(0, "already finished")
    untrained = Run(tmp_path / "untrained", train_steps=1, lr=0, target_accuracy=90)
    for _ in range(2):
        untrained.attempt(2).expect(21, "misses --target_accuracy 90")


def test_threads_follow_the_affinity_and_mpiruns_one_core_binding_is_widened(new_run, unless):
    cpus = sorted(os.sched_getaffinity(0))
    unless(len(cpus) >= 2, "two processors")
    two = ["taskset", "-c", f"{cpus[0]},{cpus[-1]}"]
    execute([*two, "mpirun", "-np", "1", *new_run().command()]).expect(
        0, "2 compute threads", "moved from mpirun's"
    )
    unmoved = execute([*two, "mpirun", "-np", "1", *new_run(rebind=False).command()])
    assert "moved from" not in unmoved.expect(0, "1 compute thread ").out
    execute([*two, *new_run().command(2)]).expect(0, "1 compute thread ")
    execute(["mpirun", "-np", "1", "--bind-to", "core", *new_run().command()]).expect(
        0, "1 compute thread ", "--bind-to none"
    )


def test_a_steady_step_faults_in_no_new_pages(tmp_path):
    def page_faults(steps):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        flags = dict(mode="train", train_steps=steps, batch_size=128, checkpoint_interval=steps)
        with Run(tmp_path / str(steps), **flags).start() as job:  # It must be a child of this process.
            job.finish().expect(0)
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt - before

    # One step's first activation alone is 720 pages.
    assert 0 < page_faults(220) < page_faults(20) + 200 * 50
