"""A run folder has one owner, a resume is the same run, and fit hands back the weights that are meant."""

import collections
import copy
import logging
import os
import queue
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from small_fit import X, Y, contents, fit, network
from torch import nn
from torch.utils.data import TensorDataset

import lockstep
from harness import Run, assert_close, execute
from lockstep._fingerprints import data_digest, function_digest
from on_disk import put_images

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
HELPER = {"PYTHONPATH": Path(lockstep.__file__).parents[1]}


def test_a_changed_call_is_refused_by_name_and_changes_nothing():
    fit(network(), collate_fn=torch.utils.data.default_collate)
    before, corrected, shifted = contents("run"), Y.clone(), network()
    corrected[7] ^= 1
    shifted[0].running_mean += 1

    def mixing(items):
        x, y = torch.utils.data.default_collate(items)
        return (x + x.roll(1, 0)) / 2, y

    for model, changes, words in [
        (network(), dict(data=TensorDataset(X, corrected)), "the training data has changed"),
        (network(), dict(collate_fn=mixing), "the collate_fn makes other batches"),
        (network(1), {}, "weights or buffers.*allow_change='weights'"),
        (shifted, {}, "weights or buffers"),
        (network(), dict(loss=nn.MultiMarginLoss()), "another graph"),
    ]:
        given = copy.deepcopy(model.state_dict())
        with pytest.raises(lockstep.TrainingError, match=words):
            fit(model, **dict(collate_fn=torch.utils.data.default_collate) | changes)
        assert contents("run") == before
        assert_close(model.state_dict(), given, 0)


def test_the_runs_own_result_or_an_allowed_change_resumes():
    expected = fit(network(), epochs=4, model_dir="whole").weights()
    model = network()
    fit(model)
    fit(model, epochs=2)
    (by_hand := network(1)).load_state_dict(fit(network(2), epochs=3, allow_change="weights").weights())
    assert_close(fit(by_hand, epochs=4).weights(), expected, 0)


def test_a_folder_belongs_to_its_call_also_while_no_trainer_runs():
    refusals = queue.SimpleQueue()  # An export refuses a forward that it sees changing a list.

    def intrude(module, _):
        if not refusals.empty() or torch.compiler.is_exporting():
            return
        refusals.put(execute(["trainer", "--model_dir", "run", "--train_steps", 1]))
        with pytest.raises(lockstep.TrainingError, match="another trainer is using"):
            fit(network())

    model = network()
    model.register_forward_pre_hook(intrude)
    fit(model, engine="graph")
    refusals.get_nowait().expect(2, "another trainer is using")


def test_other_evaluation_data_or_metrics_are_evaluated_and_the_old_best_is_kept():
    def hits(outputs, targets):
        return {"share": (outputs.argmax(1) == targets).float().mean()}

    def misses(outputs, targets):
        return {"share": (outputs.argmax(1) != targets).float().mean()}

    one_wrong = Y.clone()
    one_wrong[7] ^= 1
    for number, (labels, metrics) in enumerate([(Y, hits), (one_wrong, hits), (one_wrong, misses)]):
        run = fit(model := network(), eval_data=TensorDataset(X, labels), metrics=metrics)
        assert run.metrics["share"] == pytest.approx(metrics(model.eval()(X), labels)["share"].item())
        assert len(list(Path("run/export").glob("best*"))) == number + 1
    fit(network(), eval_data=TensorDataset(X, one_wrong), metrics=misses)
    assert len(list(Path("run/export").glob("best*"))) == 3


def test_a_command_that_describes_a_shorter_run_or_another_batch_is_refused(new_run):
    run = new_run(global_batch_size=None, batch_size=8, train_steps=None, epochs=3).train(2)
    run.attempt(2, epochs=2).expect(2, "trained for 3 epochs, but --num_epochs is 2")
    run.attempt(2, train_steps=20).expect(2, "trained for 21 steps")
    run.attempt(2, batch_size=32).expect(2, "global batch of 16, but --batch_size 32 means one of 64")
    for ranks, changes in [(1, {}), (1, dict(batch_size=16)), (2, dict(epochs=2, allow_change="num_epochs"))]:
        run.attempt(ranks, **changes).expect(0, "already finished")


def test_a_changed_branch_that_only_evaluation_takes_is_evaluated():
    class Signed(nn.Module):
        def __init__(self, sign):
            super().__init__()
            self.inner, self.sign = network(), sign

        def forward(self, x):
            return self.inner(x) if self.training else self.inner(x) * self.sign

    first, second = (
        fit(Signed(sign), eval_data=TensorDataset(X, Y), engine="graph").metrics for sign in (2, -2)
    )
    assert first["accuracy"] + second["accuracy"] == 100 < 2 * first["accuracy"]


def test_the_float32_result_of_a_16_bit_model_resumes(with_test_trainer):
    with_test_trainer(TEST_FAST_TYPES=1)  # The run then computes in bfloat16 on any processor.
    data = TensorDataset(X, Y)
    expected = fit(network()[1].bfloat16(), data, epochs=2, model_dir="whole").weights()
    fit(model := network()[1].bfloat16(), data)
    assert_close(fit(model, data, epochs=2).weights(), expected, 0)


def test_another_trainers_checkpoints_are_refused(new_run):
    run = new_run()
    (run.folder / "checkpoint-6").mkdir(parents=True)
    run.attempt().expect(2, "another trainer's checkpoint, checkpoint-6", "--init_checkpoint")


@pytest.mark.parametrize(("name", "best"), [("val_wer", min), ("macro/F1", max)])
def test_after_early_stopping_the_model_has_the_best_weights(name, best):
    held_out = TensorDataset(X, 1 - Y)

    def metrics(outputs, targets):
        return {name: outputs.softmax(1)[:, 0].std() * (1 if best is min else -1)}

    settings = dict(metrics=metrics, best_checkpoint_eval_metric=name, early_stopping_patience=2, epochs=20)
    run = fit(model := network(), eval_data=held_out, **settings)
    values = [line[name] for line in run.history if line["event"] == "eval"]
    assert run.metrics[name] == best(values) != values[-1]
    assert metrics(model.eval()(X), None)[name].item() == pytest.approx(best(values), rel=1e-5)


def test_the_direction_of_an_unknown_metric_is_asked_for_before_training():
    settings = dict(
        eval_data=TensorDataset(X, Y), metrics=lambda *_: {"mine": 1}, best_checkpoint_eval_metric="mine"
    )
    with pytest.raises(
        lockstep.TrainingError, match=r"'mine' better higher or lower.*best_checkpoint_metric_comp"
    ):
        fit(network(), **settings)
    assert not Path("run/checkpoints").exists()
    fit(network(), best_checkpoint_metric_comp="lower", **settings)
    assert fit(network(), epochs=2, **settings).metrics["step"] == 20


def test_predict_reads_images_as_its_run_did():
    put_images(Path("photos/train"), "{name}/{number}.png")
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 3))
    reading = dict(image_size=6, mean=0.2, stddev=0.1)
    execute(fit(model, "photos", **reading).command).expect(0, "already finished")
    expected = lockstep.predict(model, "photos/train", nproc=1, **reading)
    assert torch.equal(lockstep.predict(model, "photos/train", nproc=1, model_dir="run"), expected)


def test_predict_takes_no_image_settings_from_a_run_on_other_data():
    Path("arrays").mkdir()
    for name, array in dict(x=np.random.default_rng(0).random([8, 1, 6, 6], "f"), y=np.arange(8) % 2).items():
        np.save(f"arrays/{name}_train.npy", array)
        np.save(f"arrays/{name}_test.npy", array)
    fit(model := nn.Sequential(nn.Flatten(), nn.Linear(36, 2)), "arrays")
    assert lockstep.predict(model, "arrays", nproc=1, model_dir="run").shape == (8, 2)


def test_predict_refuses_a_run_that_has_lost_its_checkpoints(new_run, tmp_path):
    lockstep.export(nn.Sequential(nn.Flatten(), nn.Linear(36, 10)), torch.zeros(2, 1, 6, 6), "model.pt2")
    run = new_run(model=tmp_path / "model.pt2").train()
    (run.folder / "checkpoints").rename("elsewhere")
    flags = dict(mode="predict", model="model.pt2", datadir=tmp_path / "data")
    Run(run.folder, **flags).attempt().expect(2, "has no checkpoint")


def test_the_data_is_private_while_it_trains_and_gone_afterwards():
    Path("run/.lockstep-killed").mkdir(parents=True)
    Path("run/.lockstep-killed/.in-use").touch()
    modes = set()
    fit(
        network(),
        engine="eager",
        on_event=lambda _: modes.add(Path("run/fit/data.pt").stat().st_mode & 0o777),
    )
    assert modes == {0o600}
    assert not any(X[3].numpy().tobytes() in content for content in contents("run").values())
    assert not list(Path("run").rglob(".lockstep-*"))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.calls = nn.Embedding(2, 2, max_norm=0.1), 0
        self.register_buffer("last", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.last = x.sum()
        return self.table((x[:, 0] > 0).long()) * self.calls


def test_a_refused_call_leaves_the_model_as_it_was():
    model = Counting()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((lockstep.ExportError, lockstep.TrainingError)):
        fit(model, engine="graph")
    assert model.calls == 0
    assert_close(model.state_dict(), before, 0)


def test_a_module_that_calls_fit_when_it_is_imported_starts_no_job_within_the_job():
    Path("mine.py").write_text(
        "import torch, lockstep\n"
        "class Model(torch.nn.Linear): pass\n"
        "lockstep.fit(Model(2, 2), [(torch.ones(2), 0)], epochs=1, engine='eager')\n"
    )
    assert "if __name__ == '__main__'" in execute([sys.executable, "-c", "import mine"], env=HELPER).err


@pytest.mark.parametrize("name", ["bf16", "fsdp", "batch_sampler"])
def test_an_argument_of_the_trainers_gets_its_counterpart_and_no_guess(name):
    with pytest.raises(lockstep.TrainingError, match="is not supported: "):
        fit(network(), **{name: 1})


DIGESTS = """
import sys, numpy as np, torch, datasets
from lockstep._fingerprints import data_digest, function_digest
label = int(sys.argv[1])
labels = np.array([0, 1, label])
class Global(torch.utils.data.Dataset):
    def __getitem__(self, index): return labels[index]
class Holding:
    def __init__(self):
        self.rows, self.names, self.noise = [(torch.ones(2), label)], {"a", "b"}, np.random.default_rng()
table = datasets.Dataset.from_dict({"text": ["a", "b"], "ids": [[1, 2], [label]]})
print(*map(data_digest, [Global(), Holding(), table, table.map(lambda row: row), [{"ids": [5, label]}]]))
print(function_digest(lambda outputs, targets: outputs.mean() * label))
"""


def test_a_digest_is_the_same_in_another_process_and_follows_one_changed_label():
    def digests(label):
        command = [sys.executable, "-c", DIGESTS, str(label)]
        return subprocess.check_output(command, env=os.environ | HELPER, text=True, timeout=120).split()

    first = digests(0)
    assert digests(0) == first
    assert [one != other for one, other in zip(first, digests(1), strict=True)] == [True] * 6


def test_a_digest_follows_the_files_that_the_data_names_and_only_a_slices_own_rows():
    Path("a.png").write_text("1")
    before = data_digest([("a.png", 0)])
    Path("a.png").write_text("12")
    assert data_digest([("a.png", 0)]) != before
    assert data_digest(TensorDataset(X[:50])) == data_digest(TensorDataset(X[:50].clone()))
    assert function_digest(None) != function_digest(lambda: 0)


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_a_digest_ignores_settings_caches_and_loggers():
    Image.new("L", (80, 80), 7).save("a.png")
    data = Holder(
        settings={"epochs": 1}, cache={}, log=logging.getLogger("data"), images=[Image.open("a.png")]
    )
    before = data_digest(data)
    data.settings["epochs"], data.cache[0] = 2, X
    data.log.warning("a line")
    data.images[0].load()
    assert data_digest(data) == before


@pytest.mark.parametrize(
    "holding",
    [
        lambda value: [Image.new("L", (80, 80), value)],
        lambda value: collections.deque([value]),
        lambda value: bytes(5000) + bytes([value]),
        lambda value: np.array([("text", value)], dtype=[("name", object), ("label", int)]),
        lambda value: {number: value * (number == 70) for number in range(100)},
        lambda value: {"ids": [[1], [value]]},
        lambda value: torch.utils.data.Subset(TensorDataset(X), [value]),
    ],
    ids=["image", "deque", "bytes", "records", "labels by key", "columns", "subset"],
)
def test_a_digest_follows_data_of_any_form(holding):
    first, again, other = (data_digest(Holder(data=holding(value))) for value in (1, 1, 2))
    assert first == again != other


def test_a_functions_digest_follows_its_objects_numbers_and_not_its_paths():
    first = function_digest(Holder(threshold=0.5, output="/one"))
    assert first == function_digest(Holder(threshold=0.5, output="/other"))
    assert first != function_digest(Holder(threshold=0.6, output="/one"))
