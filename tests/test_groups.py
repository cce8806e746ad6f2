"""Parameter groups, layer decay, and the optimizers that work on whole tensors."""

import collections
import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import TensorDataset

import lockstep
import oracle
from bench import models
from harness import Run, assert_close, assert_identical, write_images

SHARDED = dict(shard_update="on", bucket_mb=0.01)


class Several:
    """Optimizers that step together."""

    def __init__(self, *optimizers):
        self.optimizers = optimizers

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


class FlatMuon(optim.Muon):
    """torch's takes matrices alone, so it gets a view of each convolution with a row for each filter."""

    def __init__(self, weights, lr, **keywords):
        self.pairs = [(weight, weight.detach().flatten(1)) for weight in weights]
        super().__init__([flat for _, flat in self.pairs], lr, **{"weight_decay": 0} | keywords)

    def step(self):
        for weight, flat in self.pairs:
            flat.grad, weight.grad = weight.grad.flatten(1), None
        super().step()


@pytest.fixture
def exact_muon(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


@pytest.fixture
def mlp():
    return models.Mlp([36, 256, 128, 10]).double()


def muon_and_adamw(model, hidden, lr, weight_decay=0, **keywords):
    named = dict(model.named_parameters())
    matrices = [named.pop(name) for name in hidden]
    return Several(
        FlatMuon(matrices, lr, weight_decay=weight_decay, **keywords),
        optim.AdamW(named.values(), lr, weight_decay=weight_decay),
    )


@pytest.mark.usefixtures("exact_muon")
@pytest.mark.parametrize(
    ("ranks", "flags", "own"),
    [
        (1, {}, {}),
        (2, dict(clip_norm=0.1), dict(nesterov=False, momentum=0.8, weight_decay=0.1)),
        (3, SHARDED | dict(clip_norm=0.1), dict(adjust_lr_fn="match_rms_adamw")),
    ],
)
def test_muon_is_torchs_without_its_rounding(ranks, flags, own, mlp, new_run, data, tmp_path):
    run = new_run(
        optimizer="muon", lr=0.003, **{"momentum": None} | flags | own, **oracle.starting_from(mlp, tmp_path)
    )
    run.attempt(ranks).expect(0, "muon for 41984 weights in 2 tensors", "adamw for 1674 weights in 4 tensors")
    optimizer = muon_and_adamw(mlp, ["fc1.weight", "fc2.weight"], 0.003, **own)
    oracle.train(mlp, optimizer, data, clip_norm=flags.get("clip_norm"))
    assert_close(run.weights(), mlp.state_dict())
    muon = optimizer.optimizers[0]
    assert_close(
        {"": run.optimizer_state()["fc1.weight.momentum_buffer"]},
        {"": muon.state[muon.pairs[0][1]]["momentum_buffer"]},
    )


def test_muon_stays_near_torchs_in_bfloat16(mlp, new_run, data, tmp_path):
    """The iteration multiplies small singular values, and bfloat16's error of 2^-9, by up to 485."""
    first = copy.deepcopy(mlp.state_dict())
    run = new_run(
        optimizer="muon",
        lr=0.001,
        momentum=None,
        global_batch_size=101,
        **oracle.starting_from(mlp, tmp_path),
    ).train()
    oracle.train(mlp, muon_and_adamw(mlp, ["fc1.weight", "fc2.weight"], 0.001), data, batch=101)
    for name in ("fc1.weight", "fc2.weight"):
        theirs = mlp.state_dict()[name]
        assert (run.weights()[name] - theirs).norm() < 0.03 * (theirs - first[name]).norm()


def test_muon_iterates_in_bfloat16_under_that_precision(new_run, tmp_path):
    flags = dict(
        optimizer="muon", dtype="float32", mixed_precision_dtype="bfloat16", momentum=0, nesterov=False
    )
    first = new_run(**flags, lr=0, train_steps=1).train().weights()["fc2.weight"]
    step = (new_run(**flags, lr=1, train_steps=1).train().weights()["fc2.weight"] - first).double()
    assert 0.9 < torch.linalg.svdvals(step)[0] < 1.3
    assert (step - step.bfloat16().double()).abs().max() < 1e-7


@pytest.mark.usefixtures("exact_muon")
def test_muon_takes_convolutions(new_run, tmp_path):
    data, model = write_images(tmp_path / "data", (28, 28)), models.MnistNetwork().double()
    flags = dict(model="mnist", image_size=28, optimizer="muon", lr=0.001, momentum=None, sync_batchnorm=True)
    run = new_run(**flags, **SHARDED, **oracle.starting_from(model, tmp_path)).train(2)
    oracle.train(model, muon_and_adamw(model, ["conv1.weight", "conv2.weight", "fc1.weight"], 0.001), data)
    assert_close(run.weights(), model.state_dict())


def test_each_rank_orthogonalises_its_own_matrices(new_run, tmp_path):
    run = new_run(optimizer="muon", hidden_sizes=[40, 41, 42, 43], train_steps=1)
    run.train(2, {"TEST_OPERATORS": tmp_path})
    shapes = [
        re.findall(
            r"^aten::linalg_vector_norm Double(\[\d+, \d+\])", (tmp_path / f"{rank}-0.txt").read_text(), re.M
        )
        for rank in (0, 1)
    ]
    assert shapes == [["[42, 43]", "[36, 40]"], ["[41, 42]", "[40, 41]"]]


@pytest.mark.usefixtures("exact_muon")
@pytest.mark.parametrize("ranks", [1, 3])
def test_groups_have_their_own_rate_decay_and_optimizer(ranks, mlp, new_run, data, tmp_path):
    from timm.optim import Lamb

    groups = [
        {"match": ["fc3"], "lr_scale": 0.1, "optimizer": "adamw", "weight_decay": 0.5},
        {"match": ["*.bias"], "lr_scale": 2, "weight_decay": 0},
        {"match": ["fc2.*"], "optimizer": "lamb", "lr_scale": 0.3},
    ]
    run = new_run(
        param_groups=groups,
        weight_decay=0.01,
        beta2=0.99,
        clip_norm=0.1,
        **SHARDED,
        **oracle.starting_from(mlp, tmp_path),
    )
    run.attempt(ranks).expect(
        0, "group 1: adamw for 1290 weights in 2 tensors", "the rest: sgd for 9216 weights"
    )
    optimizer = Several(
        optim.AdamW(mlp.fc3.parameters(), 0.005, (0.9, 0.99), weight_decay=0.5),
        optim.SGD([mlp.fc1.bias, mlp.fc2.bias], 0.1, 0.9),
        Lamb([mlp.fc2.weight], 0.015, betas=(0.9, 0.99), weight_decay=0.01, max_grad_norm=None),
        optim.SGD([mlp.fc1.weight], 0.05, 0.9, weight_decay=0.01),
    )
    oracle.train(mlp, optimizer, data, clip_norm=0.1)
    assert_close(run.weights(), mlp.state_dict())
    assert_identical(Run(tmp_path / "again", config_file=run.folder / "params.yaml").train(ranks), run)


RECIPE = dict(
    optimizer="muon", lr=0.003, beta2=0.99, weight_decay=0.1, clip_norm=0.5, layer_decay=0.8, mixup=0.5,
    cutmix=1, lr_scheduler_type="wsd", warmup_ratio=0.1, decay_steps=20, ema_decay=0.9, ema_warmup=True,
    param_groups=[
        {"match": ["fc3.weight"], "optimizer": "lamb"},
        {"match": ["fc1.bias"], "optimizer": "lion", "lr_scale": 0.1},
        {"match": ["fc2.bias"], "optimizer": "rmsprop", "lr_scale": 0.1},
    ],
)  # fmt: skip


def test_a_recipe_resumes_exactly_and_on_other_ranks(new_run):
    whole = new_run(**RECIPE, **SHARDED).train(2)
    assert_identical(
        new_run(**RECIPE, **SHARDED).train(2, train_steps=9).train(2, {"TEST_REPLAY": -1}), whole
    )
    moved = new_run(**RECIPE).train(3, train_steps=9, **SHARDED).train(1)
    assert_close(moved.weights(), whole.weights())
    moved.attempt(train_steps=21, param_groups=RECIPE["param_groups"][:1]).expect(
        2, "holds another run", "param_groups is"
    )


def test_a_recipe_is_the_same_under_any_loss_scale_and_skips_an_overflow(new_run):
    flags = RECIPE | dict(
        dtype="float32",
        mixed_precision_dtype="float16",
        train_steps=1,
        warmup_ratio=0,
        ema_decay=0,
        ema_warmup=False,
    )
    first = new_run(**flags | dict(lr=0)).train().weights()
    small, large = (new_run(**flags, loss_scale=scale).train().optimizer_state() for scale in (2**10, 2**14))
    for name, state in small.items():
        assert (large[name] - state).norm() < 1e-2 * state.norm(), name
    overflowed = new_run(**flags, loss_scale=1e30)
    overflowed.attempt(2, **SHARDED).expect(0, "float16 overflowed")
    assert_close(overflowed.weights(), first, 0)


def test_each_member_of_an_array_has_its_own_recipe(new_run):
    lists = dict(
        momentum=[0.9, 0.5],
        layer_decay=[1, 0.5],
        mixup=[0.5, 0],
        cutmix=[0, 2],
        warmup_ratio=[0.1, 0.3],
        decay_ratio=[0.5, 0.1],
        weight_decay=[0.1, 0],
    )

    def groups(lr_scale, weight_decay):
        return [
            RECIPE["param_groups"][0] | {"lr_scale": lr_scale, "weight_decay": weight_decay},
            *RECIPE["param_groups"][1:],
        ]

    flags = RECIPE | lists | dict(param_groups=groups([1, 3], [0, 0.2]))
    arrays = [new_run(**flags, fusion="on", **SHARDED).train(3), new_run(**flags, fusion="off").train()]
    assert "param_groups.1.lr_scale=3" in (arrays[0].folder / "eval.csv").read_text()
    for member, own in enumerate([groups(1, 0), groups(3, 0.2)]):
        solo = new_run(
            **flags | {name: values[member] for name, values in lists.items()} | dict(param_groups=own)
        ).train()
        for array in arrays:
            assert_close(array.weights(member), solo.weights())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (dict(param_groups="[{match: fc4}]"), "'fc4' matches no trained parameter; the nearest is 'fc"),
        (dict(param_groups="{match: fc1}", freeze="fc1"), "matches no trained parameter"),
        (dict(param_groups="[{match: 'fc*'}, {match: fc2}]"), "group 2 is empty"),
        (dict(param_groups="[{match: *.bias}]"), "quote a pattern"),
        (dict(param_groups="[{match: fc1, lr: 0.1}]"), "give lr_scale"),
        (dict(param_groups="[{match: fc1, lr_scale: -1}]"), "lr_scale: must be at least 0"),
        (dict(param_groups="[{match: fc1, weight_decy: 1}]"), "did you mean 'weight_decay'"),
        (dict(param_groups="[{lr_scale: 1}]"), "needs a match"),
        (dict(param_groups="fc1"), "expected a list of maps"),
        (dict(param_groups="[{match: fc1, optimizer: adamx}]"), "--param_groups: unknown value 'adamx'"),
        (
            dict(param_groups="[{match: fc1, lr_scale: [1, 2, 3]}]", lr=[1, 2]),
            "--param_groups.1.lr_scale has 3",
        ),
        (dict(param_groups="[{match: fc1.bias, optimizer: muon}]", nesterov=True), "muon gets no parameter"),
        (dict(optimizer="muon", hidden_sizes=""), "muon gets no parameter"),
        (dict(param_groups="[{match: fc1, momentum: 0}]"), "all groups share the run's"),
        (
            dict(param_groups="[{match: fc1, optimizer: lion}]", optimizer="adam", momentum=None),
            "adam and lion share --beta2",
        ),
        (
            dict(param_groups="[{match: fc1, optimizer: muon}]", momentum=None),
            "sgd and muon share --momentum",
        ),
        (
            dict(param_groups="[{match: fc1, optimizer: sgd}]", optimizer="muon"),
            "muon and sgd share --nesterov",
        ),
        (dict(layer_decay=0.5, hidden_sizes=""), "the model has one layer"),
    ],
)
def test_refusals(flags, words, new_run):
    new_run(**flags).attempt().expect(2, words)


def test_groups_are_the_same_in_a_file_an_override_and_a_search(new_run, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "trainer:\n  param_groups:\n    - match: [fc1, '*.bias']\n      lr_scale: 1e-1\n"
    )
    (tmp_path / "space.yaml").write_text("param_groups:\n  - [{match: [fc1, '*.bias'], lr_scale: 0.1}]\n")
    flags = dict(train_steps=None, epochs=1)
    expected = new_run(**flags, param_groups=[{"match": ["fc1", "*.bias"], "lr_scale": 0.1}]).train()
    assert_identical(new_run(**flags, config_file=tmp_path / "a.yaml").train(), expected)
    assert_identical(
        new_run(**flags, params_override="seed=1,param_groups={match: 'fc1,*.bias', lr_scale: 0.1}").train(),
        expected,
    )
    search = new_run(
        **flags, mode="tune", search="random", trials=1, search_space=tmp_path / "space.yaml"
    ).train()
    assert_close(Run(next((search.folder / "arrays").iterdir())).weights(), expected.weights(), 0)


def test_a_search_takes_one_value_of_a_group(new_run, tmp_path):
    (tmp_path / "space.yaml").write_text("param_groups:\n  - [{match: fc3, lr_scale: [1, 10]}]\n")
    new_run(mode="tune", train_steps=None, search_space=tmp_path / "space.yaml").attempt().expect(
        2, "a trial takes one value"
    )


def test_a_search_goes_on_with_trials_that_have_no_warm_up(new_run, tmp_path):
    (tmp_path / "space.yaml").write_text("warmup_ratio: [0, 1]\n")
    flags = dict(train_steps=None, epochs=3, lr=0.01, momentum=0)
    search = new_run(**flags, mode="tune", search_space=tmp_path / "space.yaml").train()
    best = search.folder / "best/params.yaml"
    assert "warmup_ratio: 0.0" in best.read_text()
    Run(tmp_path / "again", config_file=best).train()


def test_the_log_tells_of_decay_that_is_left_out(new_run):
    run = new_run(param_groups="{match: fc3, weight_decay: 5}", no_decay="*.bias", train_steps=1)
    run.attempt().expect(0, "weight decay 5, but none for 1 tensor of --no_decay")
    new_run(optimizer="lamb", momentum=None, train_steps=1).attempt().expect(0, "LAMB takes Adam's steps")


def test_groups_span_the_models_of_a_gan(tmp_path):
    groups = [{"match": "generator", "optimizer": "muon"}, {"match": "*.weight", "lr_scale": 2}]
    small = dict(fake_data=True, generated_samples=4, batch_size=4, generator_width=2, discriminator_width=2)
    run = Run(
        tmp_path,
        experiment="dcgan",
        mode="train",
        train_steps=1,
        optimizer="adamw",
        param_groups=groups,
        **small,
    )
    output = run.attempt().expect(0).out
    assert re.search(r"group 1: muon .* from generator\.", output)
    assert re.search(r"group 2: adamw .* from discriminator\.", output)


def test_layers_are_found_within_a_sequential_backbone(new_run, tmp_path):
    backbone = nn.ModuleDict(
        {
            "stem": nn.Linear(36, 8),
            "blocks": nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)),
            "norm": nn.LayerNorm(8),
        }
    )
    model = nn.Sequential(nn.Flatten(), nn.Sequential(collections.OrderedDict(backbone)), nn.Linear(8, 10))
    lockstep.export(model, torch.zeros(2, 1, 6, 6), tmp_path / "model.pt2")
    output = new_run(model=tmp_path / "model.pt2", layer_decay=0.5, train_steps=1).attempt().expect(0).out
    layers = re.findall(r"layer \d of 4: .* in (\d) tensors from (\S+)\.weight", output)
    assert layers == [("2", "1.stem"), ("2", "1.blocks.0"), ("4", "1.blocks.1"), ("2", "2")]


def test_layer_decay_on_a_resnet(new_run, tmp_path):
    write_images(tmp_path / "data", (8, 8, 3), train=8)
    flags = dict(
        model="resnet18", stem="cifar", image_size=8, channels=3, mode="train", train_steps=1, dtype="float32"
    )
    output = new_run(**flags, layer_decay=0.5).attempt().expect(0).out
    layers = re.findall(r"layer \d+ of 10: .* in (\d+) tensors from (\S+)\.weight; rate x (\S+),", output)
    blocks = [f"layer{stage}.{block}.conv1" for stage in range(1, 5) for block in (0, 1)]
    assert [name for _, name, _ in layers] == ["conv1", *blocks, "fc"]
    assert [int(tensors) for tensors, _, _ in layers] == [3, 6, 6, 9, 6, 9, 6, 9, 6, 2]
    assert [float(scale) for _, _, scale in layers] == pytest.approx(
        [0.5**n for n in range(9, -1, -1)], rel=1e-3
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = (
            nn.LayerNorm(8),
            nn.MultiheadAttention(8, 2, bias=False, batch_first=True),
        )
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))

    def forward(self, x):
        normed = self.norm1(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.mlp(x)


class Encoder(nn.Module):
    """Its modules are declared out of order, and its head is its embedding."""

    def __init__(self):
        super().__init__()
        self.head, self.norm = nn.Linear(8, 7), nn.LayerNorm(8)
        self.gpt2 = nn.ModuleDict({"h": nn.Sequential(Block(), Block()), "words": nn.Embedding(7, 8)})
        self.positions = nn.Parameter(torch.randn(5, 8))
        self.head.weight = self.gpt2.words.weight

    def forward(self, ids):
        return self.head(self.norm(self.gpt2.h(self.gpt2.words(ids) + self.positions)).mean(1))


@pytest.mark.usefixtures("exact_muon")
def test_fit_takes_parameters_as_a_match_and_finds_the_layers_and_hidden_matrices(tmp_path):
    model, tensors = Encoder().double(), (torch.randint(7, (37, 5)), torch.randint(7, (37,)))
    model.norm.bias.requires_grad_(False)
    twin = copy.deepcopy(model)
    groups = [
        {"match": model.norm.parameters(), "lr_scale": 3},
        {"match": [model.gpt2.h[0].mlp[0], "positions"], "optimizer": "adamw"},
    ]
    flags = dict(
        optimizer="muon", lr=0.01, layer_decay=0.5, shuffle=False, global_batch_size=16, train_steps=20
    )
    lockstep.fit(
        model, TensorDataset(*tensors), param_groups=groups, nproc=2, model_dir=tmp_path / "run", **flags
    )

    def optimizer_of(name, parameter):
        after = (
            2 - int(name.split(".")[2]) if ".h." in name else 0 if name in ("norm.weight", "head.bias") else 3
        )
        lr = 0.01 * 0.5**after * (3 if name == "norm.weight" else 1)
        is_hidden = ".h." in name and parameter.dim() == 2 and "h.0.mlp.0" not in name
        return FlatMuon([parameter], lr) if is_hidden else optim.AdamW([parameter], lr, weight_decay=0)

    oracle.fit(
        twin, Several(*(optimizer_of(*named) for named in twin.named_parameters())), tensors, F.cross_entropy
    )
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("group", "words"),
    [
        ({"match": [torch.zeros(3)]}, "no parameter of the model"),
        ({"params": []}, "as its 'match'"),
        ({"match": iter(())}, "holds no parameter"),
    ],
)
def test_fit_refuses_a_group(group, words, tmp_path):
    with pytest.raises(lockstep.TrainingError, match=words):
        lockstep.fit(nn.Linear(2, 2), [(torch.zeros(2), 0)], param_groups=[group], model_dir=tmp_path / "run")
