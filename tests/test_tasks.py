"""What every task promises: PyTorch's numbers, on any number of ranks, resumed, and in an array."""

import pytest
import torch
from safetensors.torch import save_file

from harness import DEVICE, Run, assert_close, assert_identical
from task_cases import CASES, Case


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    return Case(request.param, tmp_path)


def train_beside_twin(case, dtype="float64", autocast=None, **changes):
    """From the same weights, on the same batches. Returns the run, the twin, its optimizers and losses."""
    model = case.twin(case.run(train_steps=1, mode="train").train()).to(getattr(torch, dtype))
    first = case.folder / "first.safetensors"
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, first)
    run = case.run(
        init_checkpoint=first, mode="train", dtype=dtype, mixed_precision_dtype=autocast, **changes
    )
    optimizers, losses = {}, []

    def optimize(part, loss):
        if part not in optimizers:
            optimizers[part] = torch.optim.SGD(part.parameters(), run.options["lr"], momentum=0.9)
        optimizers[part].zero_grad()
        loss.backward()
        optimizers[part].step()
        losses[-1] += loss.item()

    for batch in run.batches():
        losses.append(0)
        with torch.autocast(
            "cpu", autocast and getattr(torch, autocast), bool(autocast), cache_enabled=False
        ):
            model.step(batch, optimize)
    return run, model, optimizers, losses


def test_losses_and_gradients_match_pytorch(case):
    run, model, optimizers, losses = train_beside_twin(case)
    assert run.column("loss") == pytest.approx(losses, abs=1e-8)
    assert_close(run.weights(), model.state_dict())
    # Momentum is a sum of gradients, which a small rate does not shrink.
    stored = run.optimizer_state()
    momenta = {
        parameter: state for optimizer in optimizers.values() for parameter, state in optimizer.state.items()
    }
    for name, parameter in model.named_parameters():
        expected = momenta[parameter]["momentum_buffer"]
        torch.testing.assert_close(
            stored[f"{name}.momentum_buffer"], expected, rtol=1e-8, atol=1e-8, msg=name
        )


def test_ranks_and_array_members_train_alike(case):
    rate = case.run().options["lr"]
    solo = case.run(sync_batchnorm=True).train()
    evaluation = pytest.approx({**solo.lines("eval")[-1], "time": 0}, abs=1e-8)

    pair = case.run(sync_batchnorm=True, device=DEVICE).train(2)
    assert_close(pair.weights(), solo.weights())
    assert {**pair.lines("eval")[-1], "time": 0} == evaluation

    for fusion, ranks in (("off", 1), ("on", 2)):
        array = case.run(sync_batchnorm=True, lr=[rate / 2, rate], fusion=fusion, device=DEVICE).train(ranks)
        assert_close(array.weights(1), solo.weights())
        *_, other, same = array.lines("eval")
        assert same.pop("member") == 1
        assert {**same, "time": 0} == evaluation
        assert other["loss"] != same["loss"]


def test_resume_is_exact(case):
    noisy = dict(dtype="float32", optimizer="adam", momentum=None, lr=1e-3)
    noisy |= {"dropout": 0.2} if "dropout" in case.options else {}
    whole = case.run(**noisy).train(2)
    resumed = case.run(**noisy).train(2, train_steps=2).train(2)
    assert_identical(resumed, whole)
    assert resumed.column("loss") == whole.column("loss")


def test_fake_data_with_an_empty_slice(case):
    fake = dict(datadir=None, fake_data=True, generated_samples=8, generated_eval_samples=3, train_steps=2)
    run = case.run(**fake, global_batch_size=2, sync_batchnorm=True, dtype="float32")
    assert run.train(3).lines("eval")[-1]["count"] > 0


def test_the_loss_in_bfloat16_is_within_a_few_roundings_of_autocasts(case):
    run, _, _, losses = train_beside_twin(case, "float32", "bfloat16", train_steps=1)
    assert run.column("loss") == pytest.approx(losses, rel=3 * 2**-8)


@pytest.mark.parametrize("name", ["transformer", "dcgan", "multitask"])
def test_replayed_steps_train_alike(name, tmp_path):
    case = Case(name, tmp_path)
    settings = dict(global_batch_size=2, train_steps=9)
    assert_identical(case.run(**settings).train(env={"TEST_REPLAY": 9}), case.run(**settings).train())


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(("tagger", "multitask"))])
def test_no_host_value_changes_between_steps(name, tmp_path):
    """A CUDA graph would freeze it. On a CPU the tagger trims each batch, so tests/gpu checks that one."""
    steps = Case(name, tmp_path).run(global_batch_size=4, lr_scheduler_type="cosine").operators()
    assert steps[1] == steps[2]
    assert any("Backward" in line for line in steps[1])


def test_the_operator_log_shows_a_host_value(new_run):
    steps = new_run(train_steps=3).operators(env={"TEST_HOST_VALUE": 1})
    assert next(a for a, b in zip(steps[1], steps[2], strict=True) if a != b).startswith("aten::mul")


@pytest.mark.parametrize(
    "preset",
    [
        "imagenet",
        "mobilenet",
        "transformer",
        "bert",
        "dcgan",
        "pointnet_cls",
        "pointnet_seg",
        "tagger",
        "video",
        "multitask",
    ],
)
def test_each_preset_runs_as_it_is(preset, tmp_path):
    sizes = dict(generated_samples=4, generated_eval_samples=2, batch_size=2, train_steps=1)
    run = Run(tmp_path / "run", experiment=preset, fake_data=True, device="cpu", **sizes).train()
    assert run.column("step", "eval") == [1]
    assert_close(run.weights(export="best"), run.weights(), 0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (dict(experiment="transformer", model="bert"), ["can't train --model bert", "transformer"]),
        (dict(experiment="demo", task="tagger"), ["can't train --model mnist", "bilstm"]),
        (dict(experiment="demo", model="dcgan"), ["can't train --model dcgan"]),
        (dict(experiment="demo", model="vgg16"), ["lockstep.export"]),
        (dict(experiment="transformer", flip=True), ["--flip has no effect"]),
        (dict(experiment="demo", use_crf=True), ["--use_crf has no effect"]),
        (dict(experiment="transformer", num_heads=3), ["--width 128", "--num_heads 3"]),
        (dict(experiment="dcgan", image_size=28), ["power of two"]),
        (dict(experiment="video", blocks=["2:rgb", "1:1"]), ["'1:1'", "higher level"]),
        (dict(experiment="video", blocks=["1:rgb", "1:motion"]), ["no block reads block 1"]),
        (dict(experiment="multitask", task_weights=[1, 2, 3]), ["3 values", "2 tasks"]),
    ],
)
def test_settings_that_do_not_fit_are_refused(flags, words, tmp_path):
    Run(tmp_path / "run", fake_data=True, **flags).attempt().expect(2, *words)
