"""The rate's schedules and the moving average's warm-up, against PyTorch, Transformers and timm."""

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as schedulers

import oracle
from bench import models
from harness import assert_close, assert_identical


def from_transformers(name, *arguments, **keywords):
    def make(optimizer):
        from transformers import optimization  # which takes seconds

        return getattr(optimization, name)(optimizer, *arguments, **keywords)

    return make


def one_cycle(**keywords):
    return lambda o: schedulers.OneCycleLR(o, 0.05, 20, cycle_momentum=False, **keywords)


def after_warmup(optimizer, then):
    return schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer, 1 / 4, total_iters=3), then], [4]
    )


SCHEDULES = {
    "constant": ({}, lambda o: schedulers.ConstantLR(o, 1)),
    "cosine": ({"end_lr": 0.001}, lambda o: schedulers.CosineAnnealingLR(o, 20, 0.001)),
    "polynomial": ({"power": 2, "decay_steps": 15}, lambda o: schedulers.PolynomialLR(o, 15, 2)),
    "step": ({"step_size": 2, "gamma": 0.3}, lambda o: schedulers.StepLR(o, 2 * 7, 0.3)),
    "constant+warmup": ({}, lambda o: schedulers.LinearLR(o, 1 / 4, total_iters=3)),
    "cosine+warmup": ({}, lambda o: after_warmup(o, schedulers.CosineAnnealingLR(o, 16))),
    "polynomial+warmup": ({}, lambda o: after_warmup(o, schedulers.PolynomialLR(o, 16))),
    "step+warmup": ({"step_size": 1}, lambda o: after_warmup(o, schedulers.MultiStepLR(o, [3, 10]))),
    "staircase+warmup": (
        {"lr_scheduler_divisor": 4, "lr_scheduler_divide_every_n_epochs": 1},
        lambda o: after_warmup(o, schedulers.MultiStepLR(o, [3, 10], 1 / 4)),
    ),
    "linear": ({}, lambda o: schedulers.LinearLR(o, 1, 0, 20)),
    "linear+ratio": ({"warmup_ratio": 0.11}, from_transformers("get_linear_schedule_with_warmup", 3, 20)),
    "one_cycle": ({}, one_cycle()),
    "one_cycle+ratio": (
        {"warmup_ratio": 0.23, "div_factor": 10, "final_div_factor": 3},
        one_cycle(pct_start=0.23, div_factor=10, final_div_factor=3),
    ),
    "one_cycle+warmup": ({}, one_cycle(pct_start=0.2)),
    "wsd+warmup": ({}, from_transformers("get_wsd_schedule", 4, 4, 20)),
    "wsd": (
        {"decay_ratio": 0.5, "decay_type": "1-sqrt", "end_lr": 0.005, "decay_steps": 18},
        from_transformers("get_wsd_schedule", 0, 9, 18, decay_type="1-sqrt", min_lr_ratio=0.1),
    ),
    "wsd+ratio": (
        {"warmup_ratio": 0.1, "decay_type": "linear"},
        from_transformers("get_wsd_schedule", 2, 4, 20, decay_type="linear"),
    ),
    "inverse_sqrt": ({}, from_transformers("get_inverse_sqrt_schedule", 0)),
    "inverse_sqrt+warmup": ({}, from_transformers("get_inverse_sqrt_schedule", 4)),
}


@pytest.fixture
def model():
    return models.Mlp([36, 256, 128, 10]).double()


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(name, model, new_run, data, tmp_path):
    flags, make = SCHEDULES[name]
    kind, _, warmup = name.partition("+")
    run = new_run(
        lr_scheduler_type=kind,
        warmup_steps=4 if warmup == "warmup" else 0,
        **flags,
        **oracle.starting_from(model, tmp_path),
    )
    run.train(4 if name == "cosine+warmup" else 1)
    optimizer = optim.SGD(model.parameters(), 0.05, 0.9)
    scheduler, rates = make(optimizer), []
    optimizer.register_step_post_hook(
        lambda *_: (rates.append(optimizer.param_groups[0]["lr"]), scheduler.step())
    )
    oracle.train(model, optimizer, data)
    assert run.column("lr") == pytest.approx(rates, abs=1e-14)
    assert_close(run.weights(), model.state_dict())


PLATEAU = dict(lr_scheduler_type="plateau", validation_interval=2, plateau_patience=1, gamma=0.5, end_lr=0.01)


@pytest.mark.parametrize(("metric", "mode"), [("loss", "min"), ("accuracy", "max")])
def test_plateau(metric, mode, model, new_run, data, tmp_path):
    run = new_run(
        **PLATEAU, best_checkpoint_eval_metric=metric, **oracle.starting_from(model, tmp_path)
    ).train()
    optimizer = optim.SGD(model.parameters(), 0.05, 0.9)
    scheduler = schedulers.ReduceLROnPlateau(optimizer, mode, 0.5, patience=1, min_lr=0.01)
    scores, rates = iter(run.column(metric, "eval")), []

    def after_step(*_):
        rates.append(optimizer.param_groups[0]["lr"])
        if len(rates) % 2 == 0:
            scheduler.step(next(scores))

    optimizer.register_step_post_hook(after_step)
    oracle.train(model, optimizer, data)
    assert len(set(rates)) > 2
    assert run.column("lr") == pytest.approx(rates, abs=1e-14)
    assert_close(run.weights(), model.state_dict())


def test_plateau_goes_on_after_a_resume_between_two_evaluations(new_run):
    whole = new_run(**PLATEAU).train()
    assert whole.column("lr")[0] > whole.column("lr")[10] > whole.column("lr")[-1]
    assert_identical(new_run(**PLATEAU).train(train_steps=11).train(), whole)
    assert new_run(**PLATEAU).train(train_steps=11).train(3).column("lr") == whole.column("lr")


def test_a_search_carries_each_trials_plateau_through_its_rounds(new_run, tmp_path):
    (tmp_path / "space.yaml").write_text("lr: {low: 0.01, high: 0.1}")
    flags = dict(
        lr_scheduler_type="plateau",
        plateau_patience=0,
        best_checkpoint_eval_metric="loss",
        train_steps=None,
        epochs=4,
    )
    search = new_run(**flags, mode="tune", search_space=tmp_path / "space.yaml", eta=2).train()
    last = type(search)(next((search.folder / "arrays").glob("bracket-0-round-2-*")))
    solo = type(search)(tmp_path / "solo", config_file=last.folder / "params.yaml").train()
    assert solo.column("lr")[-1] < solo.column("lr")[0]
    assert_close(last.weights(), solo.weights())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (dict(lr_scheduler_type="plateau", mode="train"), "needs evaluation data"),
        (dict(warmup_steps=2, warmup_ratio=0.1), "--warmup_ratio has no effect"),
        (dict(ema_warmup=True), "--ema_warmup has no effect"),
        (dict(decay_ratio=0.5), "it needs wsd"),
    ],
)
def test_refusals(flags, words, new_run):
    new_run(**flags).attempt().expect(2, words)


def test_the_average_warms_up_as_timms_does(model, new_run, data, tmp_path):
    from timm.utils import ModelEmaV3

    run = new_run(ema_decay=0.8, **oracle.starting_from(model, tmp_path))
    run.train(2, {"TEST_REPLAY": -1}, train_steps=9).train(3)
    optimizer = optim.SGD(model.parameters(), 0.05, 0.9)
    average, steps = ModelEmaV3(model, 0.8, use_warmup=True), iter(range(1, 21))
    optimizer.register_step_post_hook(lambda *_: average.update(model, next(steps)))
    oracle.train(model, optimizer, data)
    assert not torch.allclose(average.module.fc1.weight, model.fc1.weight)
    assert_close(run.weights(), average.module.state_dict())


def test_an_average_that_would_be_mostly_the_first_weights_is_refused(new_run):
    new_run(ema_decay=0.99, ema_warmup=False).attempt(2).expect(2, "still be 82% the first weights")
    assert new_run(ema_decay=0.99).attempt().expect(0).err == ""


def test_a_run_without_the_averages_warm_up_resumes_without_it(new_run):
    resumed = new_run(ema_decay=0.8).train(train_steps=9, ema_warmup=False).train()
    assert_close(resumed.weights(), new_run(ema_decay=0.8, ema_warmup=False).train().weights(), 0)
