import json
import os
import shutil
import signal

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from harness import assert_close, assert_identical, to_pixels, wait_for, write_images

NOISY = dict(
    dropout=0.3,
    crop_padding=1,
    flip=True,
    optimizer="adam",
    lr=0.01,
    dtype="float32",
    lr_scheduler_type="cosine",
    decay_steps=20,
)


def test_a_resumed_run_equals_an_unbroken_one(new_run):
    resumed = new_run(**NOISY).train(2, train_steps=3).train(2, train_steps=7).train(2)
    assert_identical(resumed, new_run(**NOISY).train(2))


def test_a_tasks_state_is_saved_and_comes_back_on_every_rank(new_run):
    run, with_test_tasks = new_run(task="remembering", checksum_interval=1), {"TEST_SLEEP": 0}
    run.train(2, with_test_tasks, train_steps=3).train(3, with_test_tasks, train_steps=9, batch_size="auto")
    with safe_open(run.checkpoints()[-1] / "state.safetensors", "pt") as file:
        assert json.loads(file.metadata()["state.memory"]) == {"steps": 9}
        assert file.get_tensor("memory/positions").tolist() == [0, 16, 32, 48, 64, 80, 96, 0, 16]
    run.attempt(2, {"TEST_DRIFT_RANK": 1}).expect(1, "step 10", "'memory' differs")
    run.attempt(task="classification", allow_change="task").expect(2, "has the state of [memory]")


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_to_one_rank_stops_all_after_a_checkpoint(number, new_run):
    run = new_run(**NOISY, train_steps=100, steps_in_flight=2)
    with run.start(2, {"TEST_SLEEP": 0.05}) as job:
        wait_for(lambda: run.lines("train"))
        os.kill(job.pid_of(1), number)
        job.finish().expect(75, "stopped on request")
    assert run.column("step")[-1] == int(run.checkpoints()[-1].name[5:]) < 100
    assert_identical(run.train(2), new_run(**NOISY, train_steps=100).train(2))


def test_a_stop_cuts_an_evaluation_short_and_the_next_start_makes_it(new_run, tmp_path):
    write_images(tmp_path / "data", test=100_000)
    run = new_run(train_steps=1)
    with run.start(2, {"TEST_SLEEP": 0.5}) as job:
        wait_for(lambda: run.lines("train"))
        os.kill(job.pid_of(1), signal.SIGUSR1)
        job.finish(60).expect(75)
    assert run.lines("eval") == []
    assert run.train(2).column("count", "eval") == [100_000]
    run.attempt().expect(0, "already finished")


@pytest.mark.parametrize("ranks", [1, 3])
def test_another_rank_count_sees_the_remaining_samples_and_matches(ranks, new_run):
    flags = dict(global_batch_size=None, batch_size=8)
    unbroken = new_run()
    order = to_pixels(unbroken.record()("train-inputs", 0, 36))[:, -1]
    run = new_run(**flags).train(2, train_steps=3)
    read = run.record(ranks)
    seen = torch.cat([to_pixels(read("train-inputs", rank, 36))[:, -1] for rank in range(ranks)])
    assert sorted(seen.tolist()) == sorted(order[48:].tolist())
    assert_close(run.weights(), unbroken.weights())
    assert "  global_batch_size: 16\n" in (run.folder / "params.yaml").read_text()


def test_a_changed_setting_or_data_set_is_named_unless_allowed(new_run, tmp_path):
    run = new_run().train(train_steps=3)
    before = (run.folder / "params.yaml").read_text()
    run.attempt(2, lr=0.5).expect(2, "lr is 0.5 but was 0.05", "--allow_change lr")
    run.attempt(model="branchy").expect(2, "model is branchy but was mlp")
    write_images(tmp_path / "other", train=100)
    run.attempt(datadir=tmp_path / "other").expect(2, "100 samples", "--allow_change data")
    assert (run.folder / "params.yaml").read_text() == before
    run.train(optimizer="adam", global_batch_size=10, allow_change="optimizer,global_batch_size")
    assert run.column("epoch")[8:10] == [0, 1]  # 48 samples, then 53 in batches of 10


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / "model.safetensors", 1000),
    "flipped": lambda folder: flip_a_bit(folder / "optimizer.safetensors", -1),
    "manifest": lambda folder: flip_a_bit(
        path := folder / "manifest.json", path.read_text().index('"epoch": ') + 9
    ),
    "missing": lambda folder: (folder / "manifest.json").unlink(),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_last_good_one(kind, new_run):
    run = new_run(max_to_keep=2).train(train_steps=14)
    DAMAGE[kind](run.checkpoints()[-1])
    run.attempt().expect(0, "step-00000014 is damaged", "resuming from step 7")
    assert_identical(run, new_run().train())
    assert [path.name for path in run.checkpoints()] == ["step-00000014", "step-00000020"]
    for checkpoint in run.checkpoints():
        DAMAGE[kind](checkpoint)
    run.attempt(2).expect(2, "no good checkpoint")


def test_a_second_trainer_on_a_run_folder_is_refused(new_run):
    run = new_run(train_steps=10_000)
    with run.start(env={"TEST_SLEEP": 0.05}):
        wait_for(lambda: run.lines("train"))
        run.attempt().expect(2, "another trainer is using")


def test_evaluating_other_weights_leaves_a_runs_logs_alone(new_run):
    run, other = new_run().train(), new_run(seed=2).train()
    before = run.lines("eval")
    run.attempt(mode="eval", init_checkpoint=other.folder).expect(
        0, f"test loss {other.column('loss', 'eval')[-1]:.4f}"
    )
    assert run.lines("eval") == before


def test_checkpoints_by_time(new_run):
    run = new_run(train_steps=6, checkpoint_seconds=0.01, max_to_keep=0, mode="train").train(
        2, {"TEST_SLEEP": 0.05}
    )
    steps = [json.loads((path / "manifest.json").read_text())["state"]["step"] for path in run.checkpoints()]
    assert len(steps) >= 3
    assert steps[-1] == 6


def test_init_checkpoint_takes_a_run_folder_and_names_what_does_not_fit(new_run, tmp_path):
    first = new_run().train()
    assert_close(new_run(init_checkpoint=first.folder, lr=0, seed=5).train(2).weights(), first.weights(), 0)
    weights = first.weights()
    weights["head.bias"], weights["fc1.bias"] = weights.pop("fc3.bias"), torch.zeros(3)
    save_file(weights, tmp_path / "odd.safetensors")
    result = new_run(init_checkpoint=tmp_path / "odd.safetensors").attempt(2)
    result.expect(2, "fc1.bias is [3], not [256]", "missing: fc3.bias", "unexpected: head.bias")
    torch.save(weights, tmp_path / "model.pt")
    new_run(init_checkpoint=tmp_path / "model.pt").attempt().expect(2, "never unpickled")


def test_a_checkpoint_that_appears_while_the_data_is_opened_is_resumed(new_run, tmp_path):
    earlier, later = new_run().train(train_steps=4), new_run()
    os.mkfifo(tmp_path / "gate")
    with later.start(env={"TEST_GATE": tmp_path / "gate"}) as job:
        with open(tmp_path / "gate", "w"):
            shutil.copytree(earlier.folder, later.folder)
            os.unlink(tmp_path / "gate")
        job.finish().expect(0, "resuming from step 4")
