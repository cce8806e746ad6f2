"""Healthy ranks save whatever else fails, and exports that are lost or damaged come back."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from small_fit import Flaky, X, Y, contents, fit, network
from torch import nn
from torch.utils.data import TensorDataset

import lockstep
from harness import Job, assert_close, assert_identical, wait_for
from on_disk import put_images

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
SLOW = {"TEST_SLEEP": 0.02}


def flip_a_bit(path, place=-3):
    stored = bytearray(path.read_bytes())
    stored[place] ^= 1
    path.write_bytes(stored)


def flip_bits(exports):
    for path in exports.glob("*/*.safetensors"):
        flip_a_bit(path)


def cut_short(exports):
    for path in exports.glob("*/*"):
        os.truncate(path, 20)


@pytest.mark.parametrize("harm", [flip_bits, cut_short, shutil.rmtree])
@pytest.mark.parametrize("flags", [dict(ema_decay=0.5), dict(lr=[0.05, 0.1])])
def test_a_finished_run_rebuilds_its_exports(harm, flags, new_run):
    run = new_run(best_checkpoint_eval_metric="loss", best_checkpoint_metric_comp="higher", **flags).train()
    exports = run.folder / "export"
    assert json.loads(next(exports.glob("best/info*")).read_text())["step"] < 20
    before = contents(exports)
    harm(exports)
    run.attempt(2).expect(0, "already finished", "is rebuilt")
    assert before.items() <= contents(exports).items()
    assert "rebuilt" not in run.attempt().expect(0).out


def test_a_damaged_export_is_never_loaded(new_run):
    run = new_run().train()
    flip_a_bit(file := run.folder / "export/latest/model.safetensors")
    new_run(init_checkpoint=file).attempt().expect(2, "fails its checksum")
    with pytest.raises(ValueError, match="fails its checksum"):
        lockstep.Run(run.folder, []).weights()


def test_fit_hands_back_the_best_weights_from_the_checkpoints_or_says_that_they_are_gone():
    settings = dict(eval_data=TensorDataset(X, 1 - Y), early_stopping_patience=3, epochs=20, max_to_keep=2)
    fit(best := network(), **settings)
    shutil.rmtree("run/export")
    run = fit(again := network(), **settings)
    assert_close(again.state_dict(), best.state_dict(), 0)
    shutil.rmtree("run/export")
    shutil.rmtree(f"run/checkpoints/step-{run.metrics['step']:08}")
    with pytest.raises(lockstep.TrainingError, match="no checkpoint of its step"):
        fit(network(), **settings)


def test_a_damaged_best_export_and_checkpoint_do_not_stop_a_resume(new_run):
    run = new_run(best_checkpoint_eval_metric="loss", best_checkpoint_metric_comp="higher").train()
    step = json.loads((run.folder / "export/best/info.json").read_text())["step"]
    for folder in ("export/best", f"checkpoints/step-{step:08}"):
        os.truncate(run.folder / folder / "model.safetensors", 50)
    run.attempt(train_steps=21).expect(0, "the comparison starts afresh")
    assert_close(run.weights(export="best"), run.weights(), 0)


def test_a_call_that_only_made_the_last_evaluation_can_be_repeated():
    outage = Path("outage").absolute()

    def metrics(outputs, _):
        return {"ratio": 1 / (len(outputs) < len(X) or not outage.exists())}

    settings = dict(eval_data=TensorDataset(X, Y), metrics=metrics, global_batch_size=None)
    outage.touch()
    with pytest.raises(lockstep.TrainingError, match="ZeroDivisionError"):
        fit(network(), batch_size=20, **settings)
    outage.unlink()
    assert (
        fit(network(), batch_size=10, **settings).metrics == fit(network(), batch_size=10, **settings).metrics
    )


def test_an_export_with_a_frozen_part_is_rebuilt_whole():
    def partly_frozen():
        (model := network())[1].bias.requires_grad_(False)
        return model

    before = load_file(fit(partly_frozen()).path / "export/latest/model.safetensors")
    shutil.rmtree("run/export")
    assert_close(load_file(fit(partly_frozen()).path / "export/latest/model.safetensors"), before, 0)


def test_a_later_start_keeps_exports_and_checkpoints_that_it_did_not_make(new_run):
    run = new_run(train_steps=None, epochs=8, max_to_keep=0).train()
    run.train(epochs=9, max_to_keep=None)
    assert len(run.checkpoints()) == 9
    exports = set(contents(run.folder / "export").values())
    (run.folder / "checkpoints").rename("elsewhere")
    run.attempt(init_checkpoint=run.folder / "export/best").expect(2, "an export of this --model_dir")
    assert exports < set(contents(run.train(epochs=1).folder / "export").values())


@pytest.mark.parametrize(("dies", "ranks"), [(False, 1), (False, 2), (True, 2)])
def test_healthy_ranks_save_when_the_data_fails_and_the_same_call_goes_on(dies, ranks):
    expected = fit(network(), Flaky(dies), nproc=ranks).weights()
    Path("outage").touch()
    with pytest.raises(lockstep.TrainingError, match=f"rank {ranks - 1} on .* step 8: .*sample 175"):
        fit(network(), Flaky(dies), nproc=ranks, model_dir=None)
    Path("outage").unlink()
    steps = []
    run = fit(
        network(), Flaky(dies), nproc=ranks, model_dir=None, on_event=lambda line: steps.append(line["step"])
    )
    assert steps == [9, 10]
    assert_close(run.weights(), expected, 0)


def test_healthy_ranks_save_when_a_sample_hangs():
    class Hanging(TensorDataset):
        def __getitem__(self, index):
            time.sleep(100 * (index == 175))
            return super().__getitem__(index)

    with pytest.raises(lockstep.TrainingError, match="sample 175"):
        fit(network(), Hanging(X, Y), nproc=2, collective_timeout=8)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000008"]


def test_a_due_checkpoint_is_there_before_its_evaluation_ends():
    folder = Path("run/checkpoints").absolute()

    def metrics(outputs, _):
        deadline = time.monotonic() + 20 * (len(outputs) == len(X))  # The trial gets only one batch.
        while not any(folder.glob("step-*")) and time.monotonic() < deadline:
            time.sleep(0.05)
        return {"saved": len(list(folder.glob("step-*")))}

    assert fit(network(), eval_data=TensorDataset(X, Y), metrics=metrics).metrics["saved"] == 1


def test_the_ranks_save_when_an_evaluation_sample_raises_between_checkpoints():
    Path("outage").touch()
    with pytest.raises(lockstep.TrainingError, match="sample 175 of the evaluation data"):
        fit(network(), eval_data=Flaky(dies=False), nproc=2, validation_interval=4, checkpoint_interval=100)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000004"]


def test_the_ranks_save_when_an_image_is_damaged(new_run):
    put_images(Path("photos/train"), "{name}/{number:02}.png", 48)
    Path("photos/train/cat/41.png").write_text("no image")
    run = new_run(datadir="photos", mode="train", shuffle=False)
    run.attempt(2).expect(2, "41.png")
    assert [path.name for path in run.checkpoints()] == ["step-00000002"]


def test_a_slip_in_the_metrics_shows_before_training():
    with pytest.raises(lockstep.TrainingError, match="AttributeError"):
        fit(network(), eval_data=TensorDataset(X, Y), metrics=lambda outputs, _: {"top": outputs.argmx(1)})
    assert not Path("run/metrics.jsonl").exists()


def test_metrics_that_need_all_samples_or_a_trained_model_pass_their_trial():
    def needs_all(outputs, _):
        assert len(outputs) == len(X)
        return {"rows": len(outputs)}

    def precision(outputs, targets):
        chosen = targets[outputs.argmax(1) == 1].tolist()
        sureness = outputs.softmax(1).amax(1)
        return {"precision": sum(chosen) / len(chosen), "least_sure": sureness[sureness > 0.6].min()}

    assert fit(network(), eval_data=TensorDataset(X, Y), metrics=needs_all).metrics["rows"] == len(X)
    nn.init.zeros_((model := network())[1].weight)
    model[1].bias.data = torch.tensor([0.1, 0])
    run = fit(model, eval_data=TensorDataset(X, Y), metrics=precision, model_dir="other")
    assert run.metrics["precision"] > 0.9


def mpirun_of(job):
    processes = map(psutil.Process, job.members())
    return next(process for process in processes if process.name() in ("mpirun", "prterun"))


def shared_memory_of(job):
    maps = (entry.path for pid in job.members() for entry in psutil.Process(pid).memory_maps())
    return {Path(path) for path in maps if path.startswith("/dev/shm/") and Path(path).exists()}


@pytest.mark.parametrize(("launcher", "ranks"), [("trainrun", 2), ("trainrun", 1), ("mpirun", 2)])
def test_the_ranks_save_and_leave_nothing_when_mpirun_is_killed(launcher, ranks, new_run):
    run = new_run(train_steps=5000, checkpoint_interval=5000)
    command = [launcher, "-np", ranks, "--oversubscribe", *run.command(1, SLOW)]
    with Job(command, SLOW) as job:
        wait_for(lambda: run.lines("train"))
        segments = shared_memory_of(job)
        mpirun_of(job).kill()
        result = job.finish()
        wait_for(lambda: not job.members(), 20)
    assert int(run.checkpoints()[-1].name[5:]) == run.column("step")[-1]
    assert not any(path.exists() for path in segments)
    if launcher == "trainrun":
        result.expect(69, "mpirun died of signal 9")


@pytest.mark.parametrize("launcher", ["trainrun", "mpirun"])
def test_a_frozen_rank_does_not_outlive_mpirun(launcher, new_run):
    run = new_run(train_steps=5000, collective_timeout=3)
    with Job([launcher, "-np", 2, "--oversubscribe", *run.command(1, SLOW)], SLOW) as job:
        wait_for(lambda: run.lines("train"))
        os.kill(frozen := job.pid_of(1), signal.SIGSTOP)
        wait_for(lambda: psutil.Process(frozen).status() == "stopped")
        mpirun_of(job).kill()
        wait_for(lambda: not job.members(), 40)


def test_trainrun_keeps_the_folder_between_starts_and_restarts_after_a_killed_mpirun(new_run):
    run = new_run(train_steps=200, checkpoint_interval=1000)
    launcher = ["trainrun", "-np", 2, "--oversubscribe", "--max-restarts", 1]
    with Job([*launcher, *run.command(1, SLOW)], SLOW) as job:
        wait_for(lambda: run.lines("train"))
        mpirun = mpirun_of(job)
        job.process.send_signal(signal.SIGSTOP)
        mpirun.kill()
        wait_for(lambda: list(job.members()) == [job.process.pid])
        run.attempt().expect(2, "another trainer is using")
        job.process.send_signal(signal.SIGCONT)
        assert job.finish().code == 0
    assert_identical(run, new_run(train_steps=200).train(2))
    assert not (run.folder / ".owner").exists()


def test_a_job_on_one_host_listens_on_loopback_alone(new_run):
    run = new_run(train_steps=5000)
    with Job(["trainrun", "-np", 2, "--oversubscribe", *run.command(1, SLOW)], SLOW) as job:
        wait_for(lambda: run.lines("train"))
        sockets = [each for pid in job.members() for each in psutil.Process(pid).net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} <= {"127.0.0.1", "::1"}
        assert mpirun_of(job).net_connections()
        assert not psutil.Process(job.pid_of(0)).environ().get("LD_PRELOAD")
