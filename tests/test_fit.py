"""lockstep.fit and lockstep.predict, beside plain PyTorch."""

import copy
import importlib
import json
import os
import signal
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
import torch.nn.functional as F
from plain_loop import IN_ORDER, in_pytorch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from harness import Job, assert_close, execute, wait_for
from on_disk import put_images
from python_data import CLASSES, FEATURES, Points

HELPER = {"PYTHONPATH": Path(lockstep.__file__).parents[1]}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network(outputs=CLASSES):
    return nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Linear(8, outputs)).double()


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize(("ranks", "engine"), [(1, "graph"), (2, "graph"), (3, "graph"), (3, "eager")])
def test_fit_equals_a_plain_loop_and_metrics_get_every_sample_in_order(ranks, engine):
    model, test, events = network(), Points(19), []
    expected = in_pytorch(model, Points(), cross_entropy)

    def weighted(outputs, targets):
        places = torch.arange(len(targets))
        return {
            "outputs": (outputs[:, 0] * places).sum(),
            "targets": (targets * places).sum(),
            "none": torch.nan,
        }

    run = lockstep.fit(
        model,
        Points(),
        test,
        metrics=weighted,
        on_event=events.append,
        nproc=ranks,
        batch_size=4,
        engine=engine,
        **IN_ORDER,
    )
    assert_close(model.state_dict(), expected.state_dict())
    wanted = weighted(expected(test.x), test.y)
    assert run.metrics["outputs"] == pytest.approx(wanted["outputs"].item(), abs=1e-8)
    assert (run.metrics["targets"], run.metrics["none"], run.metrics["count"]) == (
        wanted["targets"],
        None,
        19,
    )
    assert run.metrics["accuracy"] == pytest.approx(
        100 * (expected(test.x).argmax(1) == test.y).double().mean().item()
    )
    assert (
        events == run.history == list(map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines()))
    )


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, Scale, x, labels=None):
        logits = self.net(x) * Scale
        return {"logits": logits} | ({} if labels is None else {"loss": 2 * F.cross_entropy(logits, labels)})


def test_a_hugging_face_data_set_and_a_model_with_its_own_loss():
    import datasets

    points, model = Points(), Named()
    columns = dict(x=points.x.tolist(), text=["unread"] * 37, Scale=[[1.5]] * 37, label=points.y.tolist())
    expected = in_pytorch(model, points, lambda model, batch: model(1.5, *batch)["loss"])
    data = datasets.Dataset.from_dict(columns)
    lockstep.fit(model, data, nproc=2, **IN_ORDER)
    assert_close(model.state_dict(), expected.state_dict())
    outputs = lockstep.predict(
        model.requires_grad_(False), data.remove_columns("label"), nproc=3, batch_size=4
    )
    torch.testing.assert_close(outputs, expected(1.5, points.x)["logits"], rtol=0, atol=1e-8)
    assert not any(p.requires_grad for p in model.parameters())


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Named()

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class Cased(Named):
    def forward(self, x, X, label=None):
        return super().forward(x, X, label)


@pytest.mark.parametrize(("make", "keys"), [(Wrapper, None), (Cased, ["x", "X", "label"])])
def test_the_target_reaches_a_model_that_makes_its_loss_of_it(make, keys):
    model, points = make(), Points()
    rows = [(torch.tensor([1.5]).double(), *item) for item in DataLoader(points, None)]
    expected = in_pytorch(model, rows, lambda model, batch: model(*batch)["loss"])
    lockstep.fit(model, [dict(zip(keys, row, strict=True)) for row in rows] if keys else rows, **IN_ORDER)
    assert_close(model.state_dict(), expected.state_dict())


def test_metrics_get_the_targets_as_the_data_set_has_them():
    model, data = network(1), TensorDataset(Points().x, (Points().y[:, None] > 0).float())
    run = lockstep.fit(
        model,
        data,
        data,
        metrics=lambda outputs, targets: {"hits": 100 * ((outputs > 0) == targets).double().mean()},
        **IN_ORDER,
    )
    assert run.metrics["hits"] == pytest.approx(run.metrics["accuracy"])


def test_metrics_that_call_the_model_see_the_weights_that_are_evaluated():
    model, data = network(), Points()

    def metrics(outputs, _):
        return {"gap": (model(data.x[: len(outputs)]) - outputs).abs().max()}

    with pytest.raises(lockstep.ExportError, match="metrics use the model"):
        lockstep.fit(model, data, data, metrics=metrics, engine="graph")
    run = lockstep.fit(model, data, data, metrics=metrics, ema_decay=0.5, nproc=2, batch_size=4, **IN_ORDER)
    assert (run.engine, run.metrics["gap"]) == ("eager", pytest.approx(0, abs=1e-12))


def test_a_loss_and_a_collate_fn_of_the_users():
    def collate(items):
        x = torch.stack([x for x, _ in items])
        return 2 * x, x[:, :2].sin()

    model = network(2)
    expected = in_pytorch(model, Points(), lambda model, batch: F.l1_loss(model(batch[0]), batch[1]), collate)
    run = lockstep.fit(
        model, Points(), loss=lambda a, b: (a - b).abs().mean(), collate_fn=collate, nproc=2, **IN_ORDER
    )
    assert_close(model.state_dict(), expected.state_dict())
    assert run.metrics == {}


def test_class_probabilities_need_no_loss():
    model, x = network(), Points(8).x
    shares = x[:, 1 : 1 + CLASSES].softmax(1)
    expected = copy.deepcopy(model)
    F.cross_entropy(expected(x), shares).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    lockstep.fit(model, TensorDataset(x, shares), optimizer="sgd", lr=0.1, global_batch_size=8, epochs=1)
    assert_close(model.state_dict(), expected.state_dict())


def test_a_resume_traces_nothing_and_a_changed_model_is_noticed(monkeypatch):
    model, unbroken, data = network(), network(), Points(noise=True)
    unbroken.load_state_dict(model.state_dict())
    lockstep.fit(unbroken, data, model_dir="whole", epochs=4)
    lockstep.fit(model, data, model_dir="run", epochs=2, log_steps=1)
    with monkeypatch.context() as patch:
        patch.setattr(torch.export, "export", None)
        events = []
        lockstep.fit(model, data, model_dir="run", epochs=4, log_steps=1, on_event=events.append)
    assert [line["step"] for line in events] == [3, 4]
    assert_close(model.state_dict(), unbroken.state_dict(), 0)

    model[1] = nn.ReLU()
    with pytest.raises(lockstep.TrainingError, match="another graph"):
        lockstep.fit(model, data, model_dir="run", epochs=5)


@pytest.mark.parametrize("engine", ["graph", "eager"])
def test_an_array_goes_by_an_own_metric_and_gives_its_best_member(engine):
    model, test = network(), Points(20)
    settings = dict(
        lr=[1e-3, 0.3, 1e30, 1e-2],
        epochs=30,
        best_checkpoint_eval_metric="size_error",
        early_stopping_patience=2,
        engine=engine,
    )
    run = lockstep.fit(
        model,
        Points(),
        test,
        metrics=lambda outputs, _: {"size_error": -outputs.square().mean().clamp(max=1)},
        **settings,
    )
    assert (run.member, run.metrics["member"]) == (1, 1)
    assert run.metrics["size_error"] == pytest.approx(-min(1, model(test.x).square().mean().item()))
    assert "size_error" in [axes.get_title() for axes in run.plot().axes]
    execute(["trainrun", "report", run.path]).expect(0)
    assert "size_error" in (run.path / "report.html").read_text()


def test_an_eager_run_resumes_in_a_folder_where_a_graph_has_failed():
    with pytest.raises(lockstep.TrainingError, match="sample 11"):
        lockstep.fit(network(), Points(fault="raise"), model_dir="run", **IN_ORDER)
    model = network()
    for epochs in (1, 2):
        run = lockstep.fit(model, Points(), callbacks=[print], model_dir="run", epochs=epochs)
    assert run.history[-1]["epoch"] == 1


def test_a_module_of_the_users_may_have_an_enum_even_if_the_ranks_cannot_import_it(monkeypatch):
    for name in ("kinds", "gone"):
        Path(f"{name}.py").write_text("import enum\nclass Kind(enum.IntEnum):\n    CAT = 0\n")
    monkeypatch.syspath_prepend(Path.cwd())
    model, kind = network(), importlib.import_module("kinds").Kind.CAT
    Path(importlib.import_module("gone").__file__).unlink()
    run = lockstep.fit(model, Points(), callbacks=[lambda step, _: step.log(kind=int(kind))], epochs=1)
    assert run.history[-1]["kind"] == 0


def test_a_module_that_a_loss_function_only_names_is_not_left_untrained_in_silence():
    head = nn.LazyLinear(3).double()
    head(network()(Points().x))
    with pytest.raises(lockstep.TrainingError, match=r"loss\.head\.\w+ gets a gradient"):
        lockstep.fit(network(), Points(), loss=lambda output, _: head(output).square().mean(), epochs=1)


def test_copies_of_the_weights_that_a_loss_compares_with_are_not_trained():
    model = network()
    anchors = [nn.Parameter(weight.detach() + 1) for weight in model.parameters()]

    def loss(output, _):
        return sum(
            (weight - anchor).square().sum()
            for weight, anchor in zip(model.parameters(), anchors, strict=True)
        )

    with pytest.raises(lockstep.TrainingError, match=r"loss\.anchors gets a gradient"):
        lockstep.fit(model, Points(), loss=loss, epochs=1)


def test_a_callback_may_not_rename_a_parameter():
    def halve(step, model):
        prune.l1_unstructured(
            next(part for part in model.modules() if isinstance(part, nn.Linear)), "weight", 0.5
        )

    with pytest.raises(lockstep.TrainingError, match=r"weight has been renamed .* prune\.identity"):
        lockstep.fit(network(), Points(), callbacks=[halve], epochs=1)


def test_a_search_gives_its_best_trial():
    Path("space.yaml").write_text("lr: [1e-6, 0.5]")
    model, test = network(), Points(20)
    run = lockstep.fit(
        model, Points(), test, mode="tune", search="random", trials=4, search_space="space.yaml", epochs=9
    )
    assert run.metrics["loss"] == pytest.approx(cross_entropy(model, (test.x, test.y)).item(), abs=1e-8)
    assert run.metrics["loss"] == min(line["loss"] for line in run.history if line["event"] == "eval")


def test_a_job_whose_data_process_is_killed_is_restarted(tmp_path):
    class DiesOnce(Points):
        def __getitem__(self, index):
            if index == 11 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(index)

    model = network()
    expected = in_pytorch(model, Points(), cross_entropy)
    lockstep.fit(model, DiesOnce(), max_restarts=1, **IN_ORDER)
    assert (tmp_path / "died").exists()
    assert_close(model.state_dict(), expected.state_dict())


def test_a_path_goes_to_the_trainers_own_readers(tmp_path):
    put_images(tmp_path / "photos", "{name}/{number}.png")
    put_images(tmp_path / "new", "{number}.png", 5)
    model = nn.Sequential(nn.Conv2d(3, 3, 6), nn.Flatten())
    run = lockstep.fit(model, "photos", image_size=6, lr=0.3, epochs=20)
    assert run.history[-1]["loss"] < 0.1
    assert lockstep.predict(model, tmp_path / "new", image_size=6).argmax(1).tolist() == [0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    ("data", "keywords", "words"),
    [
        (Points(), dict(epohcs=3), "did you mean --epochs"),
        (7, {}, "is no data set"),
        ([], {}, "is empty"),
        (Points().x, {}, "no target"),
        (Points(fault="raise", at=0), {}, "sample 0 of the training data raised KeyError"),
        (TensorDataset(Points().x, Points().x[:, 0]), dict(loss=nn.MSELoss()), "the loss would broadcast"),
        (TensorDataset(torch.zeros(2, 3, 5), torch.zeros(2, 3).long()), {}, "second or the last dimension"),
        (TensorDataset(Points().x, (Points().x[:, 1:4] > 0).double()), {}, "no class probabilities"),
        (TensorDataset(Points().x, F.one_hot(Points().y)), {}, "no class probabilities"),
        (Points(), dict(loss=nn.CrossEntropyLoss), "give an instance"),
        (Points(), dict(criterion=nn.CrossEntropyLoss()), "a loss="),
        (Points(), dict(np=2), "nproc"),
        (Points(), dict(callbacks=1), "a callback is a function"),
        (Points(), dict(callbacks=[print], engine="graph"), "has no Python"),
        (Points(), dict(lr_scheduler=print), "needs a torch.optim optimizer"),
        (Points(), dict(metrics=dict), "metrics need eval_data"),
    ],
)
def test_a_wrong_call_is_refused_before_any_export(data, keywords, words, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.export, "export", None)
    with pytest.raises(lockstep.TrainingError, match=words) as caught:
        lockstep.fit(network(), data, **keywords)
    assert caught.value.exit_code == 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("data", "keywords", "words"),
    [
        (
            Points(fault="raise"),
            {},
            r"(?s)^rank 1 .* sample 11 of the training data raised KeyError.*\nTraceback.*in __getitem__",
        ),
        ([*list(zip(Points().x, Points().y, strict=True)), (torch.zeros(2), 0)], {}, "differ in shape"),
        (
            Points(),
            dict(metrics=lambda *_: 1 / 0),
            "(?s)the metrics function raised ZeroDivisionError.*Traceback",
        ),
        (
            Points(),
            dict(
                metrics=lambda *_: {"auc": 1},
                best_checkpoint_eval_metric="acu",
                best_checkpoint_metric_comp="higher",
            ),
            "did you mean 'auc'",
        ),
    ],
    ids=["getitem", "shapes", "metrics", "name"],
)
def test_a_failure_is_the_trainers_first_line_and_leaves_the_model_alone(data, keywords, words):
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(lockstep.TrainingError, match=words) as caught:
        lockstep.fit(model, data, Points(20), nproc=2, **IN_ORDER | keywords)
    assert caught.value.exit_code == 2
    assert_close(model.state_dict(), before, 0)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_a_last_part_that_may_be_an_input_is_not_taken_for_a_label(engine):
    model = nn.TransformerEncoderLayer(4, 1, batch_first=True)
    with pytest.raises(lockstep.TrainingError, match="may be a target, or the model's 'src_mask'"):
        lockstep.predict(model, TensorDataset(torch.zeros(2, 3, 4), torch.zeros(2, 3, 3)), engine=engine)


SCRIPT = """
import pathlib, time, torch, lockstep

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.05 * pathlib.Path("slow").exists())
        return torch.randn(4), index % 2

torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
run = lockstep.fit(model, Slow(), nproc=2, batch_size=4, epochs=20, log_steps=1)
print("result", model.weight.tolist())
"""


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [process] * (str(folder).encode() in (process / "cmdline").read_bytes())
        except OSError:
            continue
    return found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_script_that_is_interrupted_saves_and_the_same_call_goes_on(number, tmp_path):
    (tmp_path / "slow").touch()
    command = [sys.executable, "-c", SCRIPT]
    with Job(command, HELPER) as job:
        wait_for(lambda: any(path.stat().st_size for path in tmp_path.glob("runs/*/metrics.jsonl")))
        os.killpg(job.process.pid, number)
        result = job.finish()
        wait_for(lambda: not processes_in(tmp_path / "runs"), 20)
    assert len(list(tmp_path.glob("runs/*/checkpoints/step-*"))) >= 1
    if number == signal.SIGINT:
        assert result.err.endswith("KeyboardInterrupt\n")
        (tmp_path / "slow").unlink()
        resumed, anew = (execute(command, env=HELPER).expect(0).out for _ in range(2))
        assert ("resuming" in resumed, "resuming" in anew) == (True, False)
        assert resumed.splitlines()[-1] == anew.splitlines()[-1]


def test_on_event_gets_the_steps_that_end_while_the_job_stops():
    events = []

    def interrupt_once(line):
        events.append(line)
        if len(events) == 1:
            wait_for(lambda: Path("run/metrics.jsonl").read_text().count("\n") > 1)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        lockstep.fit(network(), Points(), model_dir="run", epochs=10**6, log_steps=1, on_event=interrupt_once)
    assert events == list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))


def test_a_notebook_gets_a_bar_and_a_plot(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HELPER["PYTHONPATH"]))
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(text) for text in (SCRIPT, "run.plot();")]
    )
    trained, plotted = (cell.outputs for cell in nbclient.execute(notebook, timeout=120).cells)
    shown = "".join(output.get("text", "") for output in trained)
    assert "160/160 [" in shown
    assert "samples/s" not in shown
    assert "image/png" in plotted[0].data


@pytest.mark.parametrize("call", [lockstep.fit, lockstep.predict])
def test_a_script_that_torchrun_has_started_several_times_is_refused(call, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(lockstep.TrainingError, match=r"WORLD_SIZE is 8.*trainrun -np 8"):
        call(network(), Points())
    assert os.listdir() == []


def test_a_trainer_without_cuda_beside_a_gpu_is_refused_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(lockstep.TrainingError, match=r"built without CUDA.*device='cpu'"):
        lockstep.fit(network(), Points())
    assert lockstep.fit(network(), Points(), **IN_ORDER | dict(device="cpu")).history


def test_data_that_moves_itself_off_the_cpu_is_refused():
    def collate(items):
        return [column.to("meta") for column in torch.utils.data.default_collate(items)]

    with pytest.raises(lockstep.TrainingError, match=r"is on meta.*Leave it on the CPU"):
        lockstep.fit(network(), Points(), collate_fn=collate)
