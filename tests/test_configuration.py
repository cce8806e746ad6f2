import json
import re
from pathlib import Path

import pytest
import yaml

from harness import Run, assert_identical, execute, mpirun


def resolved(*arguments):
    return yaml.safe_load(execute(["trainer", "--print_config", *arguments]).expect(0).out)


def test_later_layers_win(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "task: {experiment: cifar10}\ntrainer: {seed: 1, log_steps: 1, max_to_keep: 1, epochs: 1}"
    )
    (tmp_path / "b.json").write_text(
        json.dumps({"trainer": {"log_steps": 2, "max_to_keep": 2, "num_epochs": 2}})
    )
    config = resolved(
        "--epochs=4",
        "--params_override",
        "trainer.max_to_keep=3,trainer.num_epochs=3,task.mean=[1,2,3]",
        "--config_file",
        tmp_path / "a.yaml",
        "--config-file",
        tmp_path / "b.json",
    )
    assert [
        config["trainer"][key] for key in ("momentum", "seed", "log_steps", "max_to_keep", "num_epochs")
    ] == [0.9, 1, 2, 3, 4]
    assert config["task"]["mean"] == [1, 2, 3]
    assert config["trainer"]["model_dir"] == "runs/cifar10"


def test_flag_spellings():
    config = resolved(
        "--drop-last",
        "--shuffle=false",
        "--model",
        "mlp",
        "--hidden-sizes",
        "3",
        "4,5",
        "--lr",
        "1",
        "--lr",
        "1e-5",
        "--outf",
        "a b: é",
        "--mean",
        "-0.5",
        "--num_workers",
        "-1",
        "--datadir=",
        "--flip",
    )
    task = config["task"]
    assert (task["drop_last"], task["shuffle"], task["flip"]) == (True, False, True)
    assert (task["hidden_sizes"], task["mean"], task["datadir"]) == ([3, 4, 5], [-0.5], "")
    assert (config["trainer"]["lr"], config["trainer"]["model_dir"]) == (1e-5, "a b: é")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_windows_saves_them(encoding, tmp_path):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    (tmp_path / "c.yaml").write_bytes(f"{mark}trainer:\r\n  model_dir: Zoë 🙂\r\n  lr: 1e-3".encode(encoding))
    config = resolved("--config_file", tmp_path / "c.yaml")["trainer"]
    assert (config["model_dir"], config["lr"]) == ("Zoë 🙂", 0.001)


def test_a_file_means_what_it_means_to_python(tmp_path):
    text = """
defaults: &defaults {seed: 0x10, train_steps: 10_000, log_steps: 3}
trainer:
  <<: *defaults
  log_steps: 5
  lr: 1.0e-3
  init_seed: null
  best_checkpoint_eval_metric: ~
task: {model: MLP, flip: yes, drop_last: On, shuffle: off}
runtime: {fusion: off}
"""
    (tmp_path / "typed.yaml").write_text(text)
    python = yaml.safe_load(text)
    del python["defaults"]
    (tmp_path / "dumped.yaml").write_text(yaml.safe_dump(python))
    config = resolved("--config_file", tmp_path / "typed.yaml")
    assert config == resolved("--config_file", tmp_path / "dumped.yaml")
    assert [config["trainer"][key] for key in ("seed", "train_steps", "log_steps")] == [16, 10_000, 5]
    assert [config["task"][key] for key in ("model", "flip", "drop_last", "shuffle")] == [
        "mlp",
        True,
        True,
        False,
    ]


def test_the_imagenet_preset_warms_up_and_then_steps_down(tmp_path):
    small = dict(model="mlp", hidden_sizes=1, image_size=4, resize_size=4, generated_samples=20, batch_size=2)
    run = Run(tmp_path, experiment="imagenet", fake_data=True, mode="train", epochs=21, log_steps=1, **small)
    rates = run.train(checkpoint_interval=999).column("lr")
    assert rates == pytest.approx([0.1 * step / 9 for step in range(1, 10)] + [0.1] * 191 + [0.02] * 10)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("trainer:\n  seed: 1\n  momentun: 0.9\n", ["c.yaml:3", "did you mean 'trainer.momentum'"]),
        ("task:\n  lr: 0.1\n", ["c.yaml:2", "did you mean 'trainer.lr'"]),
        ("\n", ["c.yaml is empty"]),
        ("traner:\n  lr: 0.1\n", ["c.yaml:1", "did you mean 'trainer'"]),
        ("trainer:\n\n  batch_size: big\n", ["c.yaml:3", "whole number", "'big'"]),
        ("trainer:\n  seed: [1, 2]\n", ["c.yaml:2", "not a list"]),
        ("trainer:\n  seed: 1\n  seed: 2\n", ["c.yaml:3", "set twice"]),
        ("trainer: &a\n  <<: *a\n", ["c.yaml:2", "<< takes maps"]),
        ("trainer:\n  lr: [0.1\n", ["c.yaml:3"]),
        ("trainer:\n  nesterov: true\n  momentum: 0\n", ["c.yaml:2", "momentum"]),
    ],
)
def test_a_bad_file_is_refused_once_by_line(text, words, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    execute(mpirun(3, ["trainer", "--config_file", "c.yaml"]), cwd=tmp_path).expect(2, *words)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--bach_size 3", "did you mean --batch_size"),
        ("--experiment mnsit", "did you mean 'mnist'"),
        ("--model resnet19", "did you mean 'resnet18'"),
        ("--model mlp.", "did you mean 'mlp'"),
        ("--optimizer adma", "did you mean 'adam'"),
        ("--optimizer=", "--optimizer: unknown value ''"),
        ("--batch_size 0", "at least 1"),
        ("--lr nan", "expected a number"),
        ("--lr", "--lr needs a value"),
        ("--model_dir --seed 3", "--model_dir needs a value"),
        ("--model mpl --hidden_sizes 3", "did you mean 'mlp'"),
        ("--beta1 0.5", "no effect with --optimizer sgd"),
        ("--amp --dtype float64", "float32 weights"),
        ("--all_reduce_alg nccl --device cpu", "needs --device cuda"),
        ("--freeze fc9", "matches no parameter"),
        ("--drop_last --global_batch_size 9000", "leaves nothing"),
        ("--params_override trainer.sed=1", "did you mean 'trainer.seed'"),
        ("--config_file nowhere.yaml", "nowhere.yaml"),
        ("--mode eval", "no checkpoint"),
        ("train", "unexpected argument"),
    ],
)
def test_a_bad_flag_is_refused(arguments, words, tmp_path):
    execute(["trainer", *arguments.split()], cwd=tmp_path).expect(2, words)


def test_help_list_and_version_print_once():
    assert execute(mpirun(2, ["trainer", "--help"])).expect(0, "--model_dir").out.count("Usage:") == 1
    execute(["trainer", "--help_all"]).expect(0, "--lr_scheduler_divisor")
    execute(["trainer", "--list"]).expect(0, "cifar10", "resnet152", "classification")
    assert re.fullmatch(r"trainer \(Lockstep\) \d+\.\d+\.\d+\n", execute(["trainer", "--version"]).out)


def test_the_reference_is_current():
    """Renew it from trainer --help_markdown."""
    assert (
        execute(["trainer", "--help_markdown"]).expect(0).out
        in (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    )


def test_the_manuals_conflicts_are_refused_and_each_side_alone_is_not():
    table = (Path(__file__).parents[1] / "docs/configuration.md").read_text().partition("don't combine\n")[2]
    rows = re.findall(r"^\| `(.+)` \| `(.+)` \| (.+) \|$", table, re.M)
    assert len(rows) > 10
    for one, other, reason in rows:
        execute(["trainer", "--print_config", *one.split(), *other.split()]).expect(
            2, "can't be combined", reason
        )
    for flags in {flags for row in rows for flags in row[:2]}:
        execute(["trainer", "--print_config", *flags.split()]).expect(0)


def test_params_yaml_repeats_the_run(tmp_path):
    first = Run(
        tmp_path / "a",
        experiment="mnist",
        fake_data=True,
        batch_size=8,
        accumulation_steps=2,
        train_steps=3,
        mode="train",
    ).train(2)
    assert first.column("lr") == [0.01 * 32 / 128]
    assert_identical(Run(tmp_path / "b", config_file=first.folder / "params.yaml").train(2), first)


@pytest.mark.parametrize(
    "variables", [{"WORLD_SIZE": 2, "RANK": 1}, {"SLURM_STEP_NUM_TASKS": 4}, {"PMI_SIZE": 2}]
)
def test_alone_in_mpi_under_another_launcher(variables, new_run):
    new_run().attempt(env=variables).expect(2, "alone in MPI")


def test_an_optimizer_or_a_schedule_is_one_entry_of_the_registry(new_run):
    ours = {"TEST_SLEEP": 0}
    added = dict(optimizer="Heavy_Ball", momentum=None, rho=0.5, lr_scheduler_type="halved", lr=0.1)
    assert_identical(new_run(**added).train(env=ours), new_run(momentum=0.5, lr=0.05).train())
    new_run(rho=0.5).attempt(env=ours).expect(
        2, "--rho has no effect", "needs adadelta or rmsprop or heavy_ball"
    )
    new_run(**added, beta1=0.5).attempt(env=ours).expect(2, "--beta1 has no effect")
    new_run(**added).attempt().expect(2, "--lr_scheduler_type: unknown value 'halved'")
    new_run(optimizer="stateless", momentum=None).attempt(env=ours).expect(
        1, "0 of its kernel's 2 state tensors"
    )
    execute(["test_trainer", "--help_all"]).expect(0, "muon|heavy_ball")
    execute(["test_trainer", "--list"]).expect(0, "halved")


def test_print_graphs_shows_each_pass_once(new_run):
    result = new_run(model="normalised_mlp", sync_batchnorm=True, print_graphs=True, train_steps=1).attempt(2)
    given, rewritten = (
        result.expect(0)
        .out.split("training graph as given:")[1]
        .split("training graph after sync_batch_norm:")
    )
    assert "= aten::batch_norm(" in given
    assert "= lockstep::sync_batch_norm(" in rewritten
    assert "training graph after layered_rnns: unchanged" in rewritten
