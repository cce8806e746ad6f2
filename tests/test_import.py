"""Exported models train as they do in PyTorch."""

import copy
import json
import os
import pickle
import random
import zipfile

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import lockstep
import oracle
import zoo
from bench.idx import read_split
from harness import assert_close, assert_identical, write_images

ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my model.pt2"


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, 0.9)


def save_plain(model, example, path, dynamic=True):
    program = torch.export.export(model, (example,), dynamic_shapes=ANY_BATCH if dynamic else None)
    with path.open("wb") as file:
        torch.export.save(program, file)


def rewrite(path, change):
    """Passes the training graph's JSON through `change`."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(
                name, change(content.decode()) if name.endswith("/models/model.json") else content
            )


@pytest.mark.parametrize("how", ["helper", "plain", "baked cuda"])
def test_training_and_evaluation_match_pytorch(how, new_run, data, path):
    model, example = zoo.Convolutional(), torch.randn(3, 1, 6, 6)
    save_plain(model, example, path) if how == "plain" else lockstep.export(model, example, path)
    if how == "baked cuda":
        rewrite(path, lambda text: text.replace('"type": "cpu", "index": null', '"type": "cuda", "index": 3'))
    run = new_run(model=path, image_size=None, shuffle=False, validation_interval=20).train()
    losses = oracle.train(model.double(), sgd(model), data)
    assert run.column("loss") == pytest.approx(losses, abs=1e-8)
    assert_close(run.weights(), model.state_dict())
    zoo.Convolutional().load_state_dict(run.weights(), strict=True)

    images, labels = read_split(run.options["datadir"], "t10k")
    logits, labels = model.eval()(oracle.normalise(images)), torch.from_numpy(labels).long()
    (result,) = run.lines("eval")
    assert result["loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-8)
    assert result["top5_accuracy"] == pytest.approx(
        100 * (logits.topk(5)[1] == labels[:, None]).sum().item() / 101
    )


@pytest.mark.parametrize("plain", [False, True])
def test_dropout_is_on_in_training_and_off_in_evaluation(plain, new_run, data, path):
    model, example = nn.Sequential(nn.Flatten(), nn.Linear(36, 10), nn.Dropout(0.5)), torch.randn(2, 1, 6, 6)
    save_plain(model, example, path) if plain else lockstep.export(model.eval(), example, path)
    run = new_run(model=path, shuffle=False, lr=0, train_steps=1, global_batch_size=101).train()
    model.double().eval()

    def loss_on(images, labels):
        return F.cross_entropy(model(oracle.normalise(images)), torch.from_numpy(labels).long()).item()

    assert abs(run.column("loss")[0] - loss_on(*data)) > 0.01
    assert run.column("loss", "eval") == pytest.approx(
        [loss_on(*read_split(run.options["datadir"], "t10k"))], abs=1e-8
    )


def test_named_inputs_tied_weights_and_label_smoothing_on_three_ranks(new_run, tmp_path, path):
    model, arrays = zoo.Transformer(), zoo.text_data()
    lockstep.export(model, {"padding": arrays["padding"], "tokens": arrays["tokens"]}, path)
    run = new_run(
        model=path,
        datadir=zoo.write_arrays(tmp_path / "text", **arrays),
        image_size=None,
        shuffle=False,
        label_smoothing=0.1,
    ).train(3)
    oracle.fit(
        model.double(),
        sgd(model),
        arrays.values(),
        lambda out, y: F.cross_entropy(out[0], y, label_smoothing=0.1),
    )
    assert_close(run.weights(), model.state_dict())

    (tmp_path / "text/tokens_train.npy").rename(tmp_path / "text/ids_train.npy")
    run.attempt(mode="train").expect(2, "the model takes (padding, tokens)", "ids")


@pytest.mark.parametrize(
    ("task", "loss"), [("regression", None), ("regression", nn.SmoothL1Loss()), ("custom", F.l1_loss)]
)
def test_regression_and_carried_losses(task, loss, new_run, tmp_path, path):
    model, arrays = zoo.Stateful(), zoo.series_data()
    lockstep.export(model, arrays["x"].float(), path, loss=loss)
    run = new_run(
        model=path,
        task=task,
        datadir=zoo.write_arrays(tmp_path / "series", **arrays),
        image_size=None,
        shuffle=False,
        accumulation_steps=2,
    ).train(2)
    oracle.fit(model.double(), sgd(model), arrays.values(), loss or F.mse_loss)
    assert_close(run.weights(), model.state_dict())
    result, prediction = run.lines("eval")[-1], model(arrays["x"].clone())
    assert result["loss"] == pytest.approx((loss or F.mse_loss)(prediction, arrays["y"]).item(), abs=1e-8)
    if task == "regression":
        assert result["mae"] == pytest.approx(F.l1_loss(prediction, arrays["y"]).item(), abs=1e-8)
    new_run(model=path, task=task, fake_data=True, datadir=None, image_size=None).train()


def test_an_imported_model_resumes_exactly_and_is_known_by_its_graph(new_run, path, tmp_path):
    lockstep.export(zoo.Convolutional(dropout=0.3), torch.randn(2, 1, 6, 6), path)
    flags = dict(model=path, dtype="float32", ema_decay=0.9, sync_batchnorm=True)
    whole, parts = new_run(**flags).train(2), new_run(**flags).train(2, train_steps=9)
    moved = path.rename(tmp_path / "moved.pt2")
    assert_identical(parts.train(2, model=moved), whole)
    lockstep.export(zoo.Convolutional(dropout=0.4), torch.randn(2, 1, 6, 6), path)
    parts.attempt(train_steps=30).expect(2, "another graph")


def test_the_moving_average_is_what_is_evaluated_and_exported(new_run, data, path):
    model = zoo.Convolutional()
    lockstep.export(model, torch.randn(2, 1, 6, 6), path)
    run = new_run(model=path, shuffle=False, ema_decay=0.8, ema_warmup=False).train().train(mode="eval")
    average, optimizer = copy.deepcopy(model.double()), sgd(model)

    def update(*_):
        for mean, value in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            mean.lerp_(value, 0.2) if mean.is_floating_point() else mean.copy_(value)

    optimizer.register_step_post_hook(update)
    oracle.train(model, optimizer, data)
    assert_close(run.weights(), average.state_dict())
    images, labels = read_split(run.options["datadir"], "t10k")
    expected = F.cross_entropy(
        average.eval()(oracle.normalise(images)), torch.from_numpy(labels).long()
    ).item()
    assert run.column("loss", "eval")[-2:] == pytest.approx([expected] * 2, abs=1e-8)


class Flattening(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.fc, self.body = nn.Linear(36, 10), body

    def forward(self, x):
        return self.body(self.fc(x.view(x.size(0), -1)))


def test_a_fixed_batch_size_is_freed_where_that_is_safe(new_run, data, path):
    model = Flattening(F.relu)
    save_plain(model, torch.randn(4, 1, 6, 6), path, dynamic=False)
    run = new_run(model=path, shuffle=False).train()
    oracle.train(model.double(), sgd(model), data)
    assert_close(run.weights(), model.state_dict())
    save_plain(
        Flattening(lambda x: x.view(2, -1).softmax(1).view(4, -1)),
        torch.randn(4, 1, 6, 6),
        path,
        dynamic=False,
    )
    new_run(model=path).attempt().expect(2, "fixed at 4", "lockstep.export")


def test_a_write_through_a_view_survives_channels_last(new_run, data, path):
    class Writes(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(1, 10, 3)

        def forward(self, x):
            x = self.conv(x)
            x.view(x.size(0), -1)[:, ::3] *= 2
            return x.mean((2, 3))

    lockstep.export(model := Writes(), torch.randn(2, 1, 6, 6), path)
    run = new_run(model=path, shuffle=False).train()
    oracle.train(model.double(), sgd(model), data)
    assert_close(run.weights(), model.state_dict())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_other_kinds_of_file_are_named_with_the_remedy(new_run, path, tmp_path):
    model, example = Flattening(nn.Dropout()), torch.randn(2, 1, 6, 6)

    def refused(*words):
        new_run(model=path).attempt().expect(2, path.name, *words)

    def edited(old, new):
        save_plain(model, example, path)
        rewrite(path, lambda text: text.replace(old, new))

    refused("No such file")
    torch.save(Trap(tmp_path / "sprung"), path)
    refused("torch.save", "lockstep.export")
    path.write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    refused("pickle")
    assert not (tmp_path / "sprung").exists()
    torch.jit.save(torch.jit.trace(model.eval(), example), path)
    refused("TorchScript")
    save_plain(model, example, path)
    refused("evaluation mode")
    model.train()
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("archive/data/aotinductor/model/model.so", "")
    refused("AOTInductor")
    save_file(model.state_dict(), path)
    refused("--init_checkpoint")
    edited('"major": 8', '"major": 9')
    refused("schema version is 9")
    edited("aten.linear.default", "aten.from_file.default")
    refused("touches files")
    edited("aten.linear.default", "aten.quadratic.default")
    refused("'fc'", "aten.quadratic")
    edited("aten.linear.default", "torchvision.nms.default")
    refused("torchvision.nms")
    save_plain(Flattening(lambda x: x + torch.randn_like(x)), example, path)
    refused("random numbers", "lockstep.export")
    path.write_bytes(path.read_bytes()[:-200])
    refused("truncated")


def test_the_image_shape_comes_from_the_model(new_run, path):
    flags = dict(model=path, image_size=None, mean=[0.4, 0.5, 0.6], train_steps=1)
    lockstep.export(nn.Sequential(nn.Flatten(), nn.Linear(48, 10)), torch.randn(2, 3, 4, 4), path)
    new_run(**flags).train()
    lockstep.export(Flattening(F.relu), torch.randn(2, 1, 6, 6), path)
    new_run(**flags).attempt().expect(2, "grey images")


def test_a_model_that_does_not_fit_the_data_or_the_task_is_refused(new_run, path):
    lockstep.export(nn.Sequential(nn.Flatten(), nn.Linear(36, 4)), torch.randn(2, 1, 6, 6), path)
    new_run(model=path).attempt(2).expect(2, "4 outputs", "10 classes")
    new_run(model=path, image_size=8).attempt().expect(2, "[1, 6, 6]", "[1, 8, 8]")
    new_run(model=path, task="regression").attempt().expect(2, "predicts [4]")
    new_run(model=path, task="custom").attempt().expect(2, "loss=")


def test_an_empty_slice_passes_through_an_imported_view(new_run, path, tmp_path):
    lockstep.export(zoo.Convolutional(), torch.randn(2, 1, 6, 6), path)
    write_images(tmp_path / "data", train=18)
    flags = dict(model=path, sync_batchnorm=True, train_steps=4)
    assert_close(new_run(**flags).train(3).weights(), new_run(**flags).train().weights())


def test_models_that_would_train_otherwise_than_in_pytorch_are_refused(new_run, path):
    def refused(model, *words):
        lockstep.export(model, torch.randn(2, 1, 6, 6), path)
        new_run(model=path).attempt().expect(2, *words)

    class Counting(Flattening):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    counting = Counting(F.relu)
    counting.register_buffer("calls", torch.zeros(()))
    refused(counting, "'calls' in evaluation")
    moody = Flattening(None)
    moody.body = lambda x: (x.mean(), x) if moody.training else x
    refused(moody, "differ between training and evaluation")
    tied = Flattening(nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 10)))
    tied.body[1].weight = nn.Parameter(tied.body[0].weight.t())
    refused(tied, "different views")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return -gradient


def test_the_helper_refuses_what_it_cannot_reproduce_and_leaves_the_model_alone(path):
    example = torch.randn(2, 1, 6, 6)
    with pytest.raises(lockstep.ExportError, match="differs from the model"):
        lockstep.export(Flattening(lambda x: x * random.random()), example, path)
    with pytest.raises(lockstep.ExportError, match="is a sum"):
        lockstep.export(Flattening(F.relu), example, path, loss=nn.CrossEntropyLoss(reduction="sum"))
    with pytest.raises(lockstep.ExportError, match="another gradient"):
        lockstep.export(Flattening(Reversed.apply), example, path)
    with pytest.raises(lockstep.ExportError, match="batches over 32"):
        lockstep.export(Flattening(lambda x: x * 2 if x.size(0) > 32 else x), example, path)
    assert list(path.parent.iterdir()) == []

    model = zoo.Convolutional(0.5).eval()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    lockstep.export(model, example[:1], path)
    assert_close(model.state_dict(), before, 0)
    assert not any(part.training for part in model.modules())
    assert torch.equal(generator, torch.get_rng_state())
    assert json.loads(zipfile.ZipFile(path).read("model/lockstep/extras.json"))["inputs"] == ["x"]


@pytest.mark.parametrize(
    "body", [lambda x: x * random.random(), lambda x: -x if random.random() < 0.3 else x]
)
def test_an_example_of_zeros_hides_no_frozen_random_number(body, path):
    random.seed(0)
    model = Flattening(body)
    nn.init.zeros_(model.fc.bias)
    with pytest.raises(lockstep.ExportError, match="differs from the model"):
        lockstep.export(model, torch.zeros(2, 1, 6, 6), path)


def test_the_cpus_attention_kernel_gets_the_strides_that_it_assumes(new_run, data, path):
    class Attending(Flattening):
        def forward(self, x):
            x = self.conv(x)
            return super().forward(
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[0].sum(1)
            )

    model = Attending(F.relu)
    model.conv = nn.Conv2d(1, 4, 1)
    lockstep.export(model.double(), torch.randn(2, 1, 6, 6).double(), path)
    oracle.train(model, sgd(model), data, steps=3)
    assert_close(new_run(model=path, shuffle=False, train_steps=3).train().weights(), model.state_dict())


class Rotary(nn.Module):
    """Keeps its angles in float32 as transformers does: in a region that it opens only under autocast."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(36, 10)
        self.register_buffer("positions", torch.arange(1001.0, 1037.0).view(36, 1))

    def forward(self, x):
        from transformers.utils.generic import maybe_autocast

        with maybe_autocast("cpu", enabled=False):
            turn = (self.positions @ torch.ones(1, 1)).cos()
        return self.head(4 * x.flatten(1) * turn.flatten())


def test_a_float32_region_that_opens_only_under_autocast_is_exported(new_run, data, path):
    lockstep.export(model := Rotary(), torch.randn(2, 1, 6, 6), path)
    assert not torch.is_autocast_enabled("cpu")
    run = new_run(model=path, dtype="float32", mixed_precision_dtype="bfloat16", shuffle=False, train_steps=5)
    losses = oracle.train(model, sgd(model), data, steps=5, autocast=torch.bfloat16)
    assert run.train().column("loss") == pytest.approx(losses, rel=2**-8)


def test_a_model_that_computes_otherwise_under_autocast_is_warned_of(new_run, data, path):
    model = Flattening(lambda x: x.clamp(-0.1, 0.1) if torch.is_autocast_enabled("cpu") else x).double()
    with pytest.warns(UserWarning, match="under autocast"):
        lockstep.export(model, torch.randn(2, 1, 6, 6).double(), path)
    oracle.train(model, sgd(model), data)
    assert_close(new_run(model=path, shuffle=False).train().weights(), model.state_dict())


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_an_lstm_trains_under_mixed_precision(precision, imports):
    exact = imports.run("lstm", device="cpu", train_steps=2, epochs=None).train().column("loss")
    narrow = imports.run("lstm", device="cpu", train_steps=2, epochs=None, mixed_precision_dtype=precision)
    assert narrow.train().column("loss") == pytest.approx(exact, rel=2**-11)


def test_a_warning_of_libtorchs_is_logged_once(new_run, path):
    model = Flattening(lambda x: x + x.detach().unsqueeze(-1).var(-1).nan_to_num())
    with pytest.warns(UserWarning, match="degrees of freedom"):
        lockstep.export(model, torch.randn(2, 1, 6, 6), path)
    (line,) = new_run(model=path).attempt().expect(0).err.splitlines()
    assert line.startswith("warning: LibTorch: var(): degrees of freedom")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * ((x.size(0) & 6) + (x.size(0) | 3)) / 20,
        lambda x: x * ((x.size(0) << 1) + (x.size(0) >> 1)) / 40,
        lambda x: (torch.fft.fft(x) * (0.5 + 0.25j)).real,
    ],
    ids=["and, or", "shifts", "complex"],
)
def test_arithmetic_on_sizes_and_complex_numbers(change, new_run, data, tmp_path):
    model, path = Flattening(change), tmp_path / "modèle.pt2"
    torch.export.save(torch.export.export(model, (torch.randn(3, 1, 6, 6),), dynamic_shapes=ANY_BATCH), path)
    run = new_run(model=path, shuffle=False).train()
    assert run.column("loss") == pytest.approx(oracle.train(model.double(), sgd(model), data), abs=1e-8)


@pytest.mark.large
def test_an_archive_with_a_tensor_past_four_gibibytes(new_run, path):
    class Table(nn.Linear):
        def __init__(self):
            super().__init__(36, 10)
            self.table = torch.zeros(2**32 + 10, dtype=torch.uint8)
            self.table[-10] = 200

        def forward(self, x):
            return super().forward(x.flatten(1)) + self.table[-10:]

    save_plain(Table(), torch.zeros(2, 1, 6, 6), path)
    assert new_run(model=path, train_steps=1, mode="train").train(timeout=600).column("loss")[0] > 100
