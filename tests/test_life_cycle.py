"""The modes around training, the best export, early stopping, and other programs' flags."""

import json
import signal

import pytest
from safetensors.torch import load_file

from harness import assert_close, assert_identical, execute, wait_for


def best_of(run, suffix=""):
    return json.loads((run.folder / f"export/best/info{suffix}.json").read_text())


def saved(run, step, name="model"):
    return load_file(run.folder / f"checkpoints/step-{step:08}/{name}.safetensors")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_post_evaluation_comes_once_at_the_end(new_run):
    run = new_run(mode="train_and_post_eval").train(2)
    assert run.column("step", "eval") == [20]
    assert run.column("loss", "eval") == new_run().train(2).column("loss", "eval")[-1:]


def test_epochs_and_evaluations_can_be_shortened(new_run):
    settings = dict(iters_per_epoch=2, validation_steps=3, train_steps=None, num_epochs=3)
    run = new_run(**settings).train()
    assert run.column("epoch") == [0, 0, 1, 1, 2, 2]
    assert run.column("count", "eval") == [48] * 3
    other = new_run(**settings).train(3, num_epochs=1).train(2)
    assert other.column("loss", "eval") == pytest.approx(run.column("loss", "eval"), abs=1e-8)
    assert run.train(2, mode="eval", global_batch_size=None).column("count", "eval")[-1] == 48


@pytest.mark.parametrize(
    ("metric", "way", "column", "choose"),
    [
        (None, None, "accuracy", max),
        ("loss", None, "loss", min),
        ("top5_accuracy", "lower", "top5_accuracy", min),
    ],
)
def test_the_best_export_is_remembered_across_restarts(new_run, metric, way, column, choose):
    criterion = dict(best_checkpoint_eval_metric=metric, best_checkpoint_metric_comp=way)
    run = new_run(validation_interval=1, checkpoint_interval=1, max_to_keep=0, **criterion)
    run.train(train_steps=19).train(2)
    best = choose(sorted(run.lines("eval"), key=lambda line: line["loss"]), key=lambda line: line[column])
    assert best["step"] < 20
    assert (best_of(run)["step"], best_of(run)[column]) == (best["step"], best[column])
    assert_close(run.weights(export="best"), saved(run, best["step"]), 0)


def test_each_member_has_its_own_best(new_run):
    settings = dict(validation_interval=2, best_checkpoint_eval_metric="loss")
    array = new_run(lr=[0.001, 0.2], **settings).train()
    assert best_of(array, "-0")["step"] != best_of(array, "-1")["step"]
    assert_close(array.weights(1, "best"), new_run(lr=0.2, **settings).train().weights(export="best"))


def test_an_unknown_metric_is_refused_before_training(new_run):
    run = new_run(best_checkpoint_eval_metric="acuracy")
    run.attempt(2).expect(2, "did you mean 'accuracy'")
    assert not run.folder.exists()


def test_early_stopping_ends_where_it_would_have_without_a_restart(new_run):
    settings = dict(
        validation_interval=2, best_checkpoint_eval_metric="loss", early_stopping_patience=3, train_steps=99
    )
    run = new_run(**settings)
    run.attempt(2).expect(0, "stopped early")
    losses, last = run.column("loss", "eval"), run.column("step")[-1]
    assert losses.index(min(losses)) == len(losses) - 4
    assert_close(run.weights(), saved(run, last), 0)
    run.attempt(2).expect(0, "already finished", "--early_stopping_patience")

    assert_identical(new_run(**settings).train(2, train_steps=last - 2).train(2), run)
    assert run.train(early_stopping_patience=4).column("step")[-1] > last
    assert new_run(**settings, early_stopping_min_delta=9).train().column("step")[-1] == 8


def test_continuous_evaluation_follows_a_run_from_before_its_start_to_its_end(new_run):
    run = new_run(checkpoint_interval=4, max_to_keep=0)
    with run.start(2, mode="continuous_eval") as evaluator:
        wait_for((run.folder / ".evaluation.lock").exists)
        run.attempt(mode="continuous_eval").expect(2, "another job is evaluating")
        assert not (run.folder / "params.yaml").exists()
        run.train(env={"TEST_SLEEP": 0.05}, mode="train")
        evaluator.finish().expect(0, "has ended")
    assert "mode: train\n" in (run.folder / "params.yaml").read_text()
    expected = new_run(validation_interval=4).train()
    assert run.column("step", "eval") == [4, 8, 12, 16, 20]
    assert run.column("loss", "eval") == pytest.approx(expected.column("loss", "eval"), abs=1e-8)
    assert_close(run.weights(export="best"), expected.weights(export="best"))

    run.train(mode="train", train_steps=24).train(mode="continuous_eval")
    assert run.column("step", "eval") == [4, 8, 12, 16, 20, 24]


def test_continuous_evaluation_survives_clean_up_and_damage(new_run):
    run = new_run(checkpoint_interval=1, max_to_keep=1, train_steps=60)
    with run.start(env={"TEST_SLEEP": 0.1}, mode="continuous_eval") as evaluator:
        wait_for((run.folder / ".evaluation.lock").exists)
        run.train(env={"TEST_SLEEP": 0.02}, mode="train")
        evaluator.finish().expect(0)
    steps = run.column("step", "eval")
    assert 1 < len(steps) < 60
    assert steps == sorted({*steps, 60})

    damaged = new_run(mode="train").train()
    (damaged.checkpoints()[0] / "model.safetensors").write_text("")
    damaged.attempt(mode="continuous_eval").expect(0, "passing over step 7")
    assert damaged.column("step", "eval") == [14, 20]


def test_continuous_evaluation_ends_at_its_timeout_or_on_request(new_run):
    run = new_run(mode="continuous_eval", collective_timeout=1)
    run.attempt(2, continuous_eval_timeout=2.5).expect(0, "no new checkpoint for 2.5 s")
    waiting = new_run(mode="continuous_eval")
    with waiting.start() as job:
        wait_for((waiting.folder / ".evaluation.lock").exists)
        job.process.send_signal(signal.SIGTERM)
        job.finish().expect(75)


def test_continuous_fine_tuning_starts_from_each_checkpoint_and_deletes_nothing(new_run):
    pretraining = new_run(mode="train", checkpoint_interval=5).train()
    before = snapshot(pretraining.folder)
    run = new_run(mode="continuous_train_and_eval", init_checkpoint=pretraining.folder, train_steps=3, seed=5)
    run.folder.mkdir()
    (run.folder / "notes.txt").write_text("mine")
    run.train(2, pretrain_steps=12)
    assert sorted(path.name for path in run.folder.glob("metrics-*")) == ["metrics-10.json", "metrics-5.json"]

    expected = new_run(init_checkpoint=pretraining.checkpoints()[1], train_steps=3, seed=5).train(2)
    assert_close(
        load_file(run.folder / "from-step-00000010/export/latest/model.safetensors"), expected.weights(), 0
    )
    assert (
        json.loads((run.folder / "metrics-10.json").read_text())["loss"]
        == expected.column("loss", "eval")[-1]
    )

    run.attempt(lr=0.5).expect(2, "lr is 0.5")
    run.attempt(init_checkpoint=expected.folder).expect(2, "init_checkpoint is")
    assert "lr: 0.05\n" in (run.folder / "params.yaml").read_text()
    run.attempt(model_dir=f"{run.folder}/.").expect(0, "has ended")
    run.attempt(model_dir=run.folder.with_name("new"), pretrain_steps=3).expect(2, "nothing was fine-tuned")
    assert len(list(run.folder.glob("metrics-*"))) == 4
    assert (run.folder / "notes.txt").read_text() == "mine"
    pretraining.attempt(mode="continuous_train_and_eval", init_checkpoint=pretraining.folder).expect(
        2, "another run"
    )
    assert snapshot(pretraining.folder) == before


def test_continuous_fine_tuning_goes_on_after_its_source_is_cleaned_up(new_run):
    pretraining = new_run(mode="train", checkpoint_interval=5, max_to_keep=1, train_steps=5).train()
    run = new_run(mode="continuous_train_and_eval", init_checkpoint=pretraining.folder)
    expected = new_run(init_checkpoint=pretraining.folder).train()
    with run.start(env={"TEST_SLEEP": 0.2}) as job:
        wait_for((run.folder / "from-step-00000005/metrics.jsonl").exists)
        job.process.kill()
    pretraining.train(train_steps=10)
    run.train()
    assert_close(
        load_file(run.folder / "from-step-00000005/export/latest/model.safetensors"), expected.weights(), 0
    )
    assert (run.folder / "metrics-10.json").exists()


@pytest.mark.parametrize("strategy", ["mirrored", "multi_worker_mirrored", "one_device", "off"])
def test_distribution_strategies(new_run, strategy):
    run = new_run(distribution_strategy=strategy, train_steps=1).train()
    result = run.attempt(2, train_steps=2)
    result.expect(0) if "mirrored" in strategy else result.expect(2, strategy, "one rank")


REPLACEMENTS = {
    "--gin_file a.gin": "--config_file",
    "--gin_params=a=1": "--params_override",
    "--num_gpus 2": "mpirun -np",
    "--use_torchvision": "--stem imagenet",
    "--save-init-model": "--init_seed",
    "--load_init_model": "--init_checkpoint",
    "--serial_num 3": "--unfused",
    "--netD d.pth": "--init_checkpoint",
    "--convergence_test": "convergence.csv",
    "--dry-run": "--train_steps 1",
    "--version v2": "mobilenet_v2",
    "--tpu local": "no TPU",
    "--device xla": "no TPU",
    "--num_hpus 8": "no Habana HPU",
    "--distribution_strategy tpu": "no TPU",
    "--distribution_strategy parameter_server": "no parameter server",
    "--params_override runtime.num_cores_per_replica=2": "no model parallelism",
    "--lr_scheduler_type WarmupAndExponentialDecayScheduler": "staircase",
    "--dataset /data/cifar": "--datadir",
    "--experiment resnet": "cifar10",
}


@pytest.mark.parametrize("flags", REPLACEMENTS)
def test_another_program_s_flag_names_its_replacement(flags):
    execute(["trainer", "--print_config", *flags.split()]).expect(2, REPLACEMENTS[flags])


def test_another_program_s_flags_work_where_they_can():
    flags = "--experiment dcgan --batchSize 7 --nz 9 --ngf 8 --imageSize 32 --dataroot x --iters-per-epoch 5"
    result = execute(["trainer", "--print_config", *flags.split()])
    result.expect(
        0, "batch_size: 7", "latent_size: 9", "generator_width: 8", "datadir: x", "iters_per_epoch: 5"
    )


@pytest.mark.parametrize(("metric", "goal"), [("bits", "lower"), ("negated_loss", "higher")])
def test_the_best_weights_go_by_the_goal_that_a_metric_states(metric, goal, new_run):
    run = new_run(task="misnamed", best_checkpoint_eval_metric=metric).train(env={"TEST_SLEEP": 0})
    best = json.loads((run.folder / "export/best/info.json").read_text())
    assert best["criterion"] == f"{metric}, {goal}"
    assert best["loss"] == min(run.column("loss", "eval")) < max(run.column("loss", "eval"))


def test_the_goal_of_a_tasks_metric_is_not_guessed_from_its_name(new_run):
    run = new_run(task="misnamed", best_checkpoint_eval_metric="unstated_error")
    run.attempt(env={"TEST_SLEEP": 0}).expect(2, "better higher or lower")
