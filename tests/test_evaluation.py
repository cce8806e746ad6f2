"""An evaluation is that of the run that made the weights, and equal weights give one result."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lockstep
from harness import Run
from on_disk import put_arrays, put_images, put_list
from task_cases import Case


def result_of(run):
    return {key: value for key, value in run.lines("eval")[-1].items() if key not in ("step", "time")}


@pytest.fixture
def trained(new_run, tmp_path):
    put_images(tmp_path / "set", "train/{name}/{number}.png")
    put_images(tmp_path / "set", "val/{name}/{number}.png", 9, 12)
    sizes = dict(image_size=4, resize_size=5, channels=3, hidden_sizes=5)
    return new_run(datadir=tmp_path / "set", mean=0.2, stddev=0.1, lr=0.001, train_steps=2, **sizes).train()


@pytest.mark.parametrize("source", ["", "export/best", "checkpoints/step-00000002", "a copy"])
def test_an_evaluation_takes_the_settings_of_its_weights(source, trained, tmp_path):
    weights = trained.folder / source
    if source == "a copy":
        weights = shutil.copy(trained.folder / "export/latest/model.safetensors", tmp_path)
    other = Run(tmp_path / "other", mode="eval", init_checkpoint=weights, datadir=tmp_path / "set")
    other.attempt(2).expect(0, "as in the run that made the weights", "mean [0.2]")
    assert result_of(other) == pytest.approx(result_of(trained), abs=1e-8)


def test_a_run_is_evaluated_by_its_folder_alone(trained):
    expected = result_of(trained)
    assert result_of(Run(trained.folder, mode="eval").train()) == expected
    assert len(trained.lines("eval")) == 3


def test_a_given_setting_wins_and_is_pointed_out(trained, tmp_path):
    other = Run(tmp_path / "other", mode="eval", init_checkpoint=trained.folder, mean=0.7)
    other.attempt().expect(0, "--mean is [0.7], though the weights were trained with [0.2]")
    assert result_of(other)["loss"] != result_of(trained)["loss"]


def test_classes_keep_their_numbers_in_a_set_that_lacks_some(trained, tmp_path):
    def summed_loss(*names):
        folder = tmp_path / "-".join(names)
        for name in names:
            shutil.copytree(tmp_path / "set/val" / name, folder / name)
        result = result_of(
            Run(
                folder.with_suffix(".run"), mode="eval", init_checkpoint=trained.folder, datadir=folder
            ).train()
        )
        return result["loss"] * result["count"]

    assert summed_loss("ant") + summed_loss("bee", "cat") == pytest.approx(
        9 * result_of(trained)["loss"], abs=1e-8
    )
    (tmp_path / "ant/ant").rename(tmp_path / "ant/wasp")
    unknown = Run(tmp_path / "other", mode="eval", init_checkpoint=trained.folder, datadir=tmp_path / "ant")
    unknown.attempt().expect(2, "wasp is a class that the training set does not have")


@pytest.mark.parametrize("name", ["transformer", "tagger"])
def test_text_is_evaluated_with_the_vocabulary_of_its_weights(name, tmp_path):
    case = Case(name, tmp_path)
    run = case.run().train()
    next(case.data.glob("*train*")).unlink()
    other = Run(tmp_path / "other", mode="eval", init_checkpoint=run.folder, datadir=case.data).train()
    assert result_of(other) == pytest.approx(result_of(run), abs=1e-8)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4)

    def forward(self, x):
        noise = torch.randn_like(x)
        return F.mse_loss(self.net(x + noise), noise)


def test_equal_weights_give_one_loss_for_a_model_that_draws_noise(new_run, tmp_path):
    lockstep.export(Denoiser(), torch.zeros(2, 4), tmp_path / "noisy.pt2")
    put_arrays(tmp_path / "set", x=np.random.default_rng(0).random((37, 4)))
    flags = dict(
        model=tmp_path / "noisy.pt2",
        task="custom",
        datadir=tmp_path / "set",
        image_size=None,
        lr=1e-30,
        train_steps=2,
        validation_interval=1,
    )
    runs = [new_run(**flags).train(), new_run(**flags, batch_size=3).train(3)]
    losses = [loss for run in runs for loss in run.column("loss", "eval")]
    assert losses == pytest.approx([losses[0]] * 4, abs=1e-12)
    assert runs[1].column("count", "eval") == [37, 37]
    assert new_run(**flags | dict(lr=[1e-30, 2e-30])).train().column("loss", "eval") == pytest.approx(
        losses, abs=1e-12
    )


def test_a_tie_goes_to_the_lower_loss(new_run, tmp_path):
    model = nn.Linear(2, 2)
    model.load_state_dict({"weight": 0.01 * torch.eye(2), "bias": torch.zeros(2)})
    lockstep.export(model, torch.zeros(2, 2), tmp_path / "right.pt2")
    put_arrays(tmp_path / "set", x=np.eye(2), y=[0, 1])
    run = new_run(
        model=tmp_path / "right.pt2",
        datadir=tmp_path / "set",
        image_size=None,
        lr=[0.001, 0.5],
        train_steps=3,
    )
    table = run.attempt().expect(0).out.split("lr=")
    assert set(run.column("accuracy", "eval")) == {100}
    assert json.loads((run.folder / "export/best/info-1.json").read_text())["step"] == 3
    assert [part.split()[0] for part in table[-2:]] == ["0.5", "0.001"]


@pytest.mark.parametrize(
    ("outputs", "sigmoid", "loss"),
    [(1, False, None), (1, False, nn.BCEWithLogitsLoss()), (1, True, nn.BCELoss()), (3, False, None)],
)
def test_yes_or_no_outputs_get_their_loss_and_accuracy(outputs, sigmoid, loss, new_run, tmp_path):
    x, y = torch.randn(21, 4).double(), torch.randint(2, (21, outputs)).double()
    put_arrays(tmp_path / "set", x=x.numpy(), y=y.squeeze(1).long().numpy())
    model = nn.Sequential(nn.Linear(4, outputs), *[nn.Sigmoid()] * sigmoid)
    lockstep.export(model, torch.zeros(2, 4), tmp_path / "m.pt2", loss=loss)
    run = new_run(model=tmp_path / "m.pt2", datadir=tmp_path / "set", image_size=None, train_steps=3).train(2)
    model.double().load_state_dict(run.weights())
    logits, result = model[0](x), result_of(run)
    right = (logits > 0) == y.bool()
    assert result["loss"] == pytest.approx(F.binary_cross_entropy_with_logits(logits, y).item(), abs=1e-8)
    assert result["accuracy"] == pytest.approx(100 * right.double().mean().item())
    assert result.get("exact_match", result["accuracy"]) == pytest.approx(
        100 * right.all(1).double().mean().item()
    )


def test_a_list_with_a_column_for_each_class(new_run, tmp_path):
    put_images(tmp_path / "set", "{number}.png", 2)
    for split in ("train", "val"):
        put_list(tmp_path / f"set/{split}.csv", "path,all,some,none", "{number}.png,1,{number},0", 2)
    run = new_run(datadir=tmp_path / "set", label_column=["all", "some", "none"])
    run.attempt().expect(0, "any number for a sample: all (2), some (1), none (0)")
    assert result_of(run)["exact_match"] == 100


def test_other_data_has_its_labels_read_as_the_run_read_its_own(new_run, tmp_path):
    for value in (10.5, 20.5):
        put_images(tmp_path / f"values/train/{value}", "{number}.png", 2)
    shutil.copytree(tmp_path / "values/train", tmp_path / "values/val")
    (tmp_path / "tags").mkdir()
    np.savez(tmp_path / "tags/train.npz", x=np.eye(3), y=1 - np.eye(3))
    np.savez(tmp_path / "tags/val.npz", x=np.eye(3), y=np.eye(3))
    for name, flags in dict(
        values=dict(task="regression", label_kind="numbers"), tags=dict(image_size=None)
    ).items():
        run = new_run(datadir=tmp_path / name, train_steps=1, **flags).train()
        alone = shutil.move(next((tmp_path / name).glob("val*")), tmp_path)
        other = Run(tmp_path / f"{name}-run", mode="eval", init_checkpoint=run.folder, datadir=alone)
        assert result_of(other.train()) == pytest.approx(result_of(run), abs=1e-8)


def test_other_files_beside_the_training_data_are_evaluated_whole(new_run, tmp_path):
    put_images(tmp_path / "set", "{number}.png")
    put_list(tmp_path / "set/train.csv", "path,label", "{number}.png,{name}")
    run = new_run(datadir=tmp_path / "set", validation_fraction=0.25, train_steps=1).train()
    put_list(tmp_path / "set/new.csv", "path,label", "{number}.png,{name}", 7)
    assert Run(run.folder, mode="eval", eval_files="new.csv").train().column("count", "eval") == [3, 7]


def test_continuous_evaluation_runs_out_of_patience(new_run):
    run = new_run(mode="train", lr=1e-30, checkpoint_interval=2, max_to_keep=0).train()
    watcher = Run(run.folder, mode="continuous_eval", early_stopping_patience=2)
    watcher.attempt(2).expect(0, "stopped early")
    assert watcher.train().column("step", "eval") == [2, 4, 6]
    assert watcher.train(early_stopping_patience=3).column("step", "eval") == [2, 4, 6, 8]


def test_continuous_evaluation_goes_on_from_the_file_of_version_0_1(new_run):
    run = new_run(mode="train", checkpoint_interval=5, max_to_keep=0).train()
    (run.folder / "evaluated_step").write_text("10 99.5\n")
    assert Run(run.folder, mode="continuous_eval").train().column("step", "eval") == [15, 20]
    progress = json.loads((run.folder / "evaluated_step").read_text())
    assert (int(progress["step"]), progress["best_accuracy"]) == (20, 99.5)
