"""--recompute: less memory, and the same bits."""

import pytest
import torch
from torch import nn

import lockstep
from harness import assert_identical, write_images
from task_cases import Case

SHORT = dict(epochs=None, train_steps=3, mode="train", momentum=0.9)


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("gpt2", 2, dict(accumulation_steps=2, bucket_mb=0.01)),
        ("gpt2", 1, dict(mixed_precision_dtype="bfloat16")),
        ("gpt2", 1, dict(lr=[0.01, 0.02], fusion="on")),
        ("rotary", 1, dict(freeze="*.layers.0")),
        ("lstm", 1, dict(lr=[0.01, 0.02], fusion="on")),
        ("resnet", 1, {}),
        ("resnet", 3, dict(sync_batchnorm=True, global_batch_size=2)),
        ("resnet", 1, dict(lr=[0.01, 0.02], fusion="on", global_batch_size=4)),
    ],
    ids=[
        "accumulating",
        "bfloat16",
        "fused",
        "frozen",
        "without_a_fused_form",
        "batch_norm",
        "empty_slice",
        "fused_batch_norm",
    ],
)
def test_imported_models_keep_their_bits(name, ranks, flags, imports):
    run = imports.run(name, **SHORT | flags, recompute="*" if name == "lstm" else "auto")
    run.attempt(ranks).expect(0, "backward recomputes")
    assert_identical(run, imports.run(name, **SHORT | flags).train(ranks), 1 if "lr" in flags else None)


def test_a_gan_runs_its_discriminator_twice_before_backward(tmp_path):
    case = Case("dcgan", tmp_path)
    assert_identical(case.run(train_steps=3, recompute="*").train(), case.run(train_steps=3).train())


def test_a_resume_may_turn_it_on(new_run, tmp_path):
    write_images(tmp_path / "data", (8, 8, 3), train=16)
    flags = dict(model="mobilenet_v3_small", image_size=8, channels=3, mode="train", train_steps=2)
    run = new_run(**flags).train(train_steps=1)
    run.attempt(recompute="auto").expect(0, "resuming", "backward recomputes")
    assert_identical(run, new_run(**flags).train())


class Residual(nn.Module):
    """It writes to its input, and its caller writes to its output."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 24), nn.Dropout(0.3), nn.GELU(), nn.Linear(24, 8))

    def forward(self, x, other=None):
        x += 1
        return self.body(x * (x if other is None else other).detach().cos())


class Looped(nn.Module):
    def __init__(self, twice=False):
        super().__init__()
        self.stem, self.head, self.twice = nn.Linear(36, 8), nn.Linear(8, 10), twice
        self.blocks = nn.ModuleList([Residual(), Residual()])

    def forward(self, images):
        x = self.stem(images.flatten(1))
        for block in (*self.blocks, self.blocks[1]):
            x = block(x, x[:, :1] if self.twice else None).mul_(2)
        return self.head(x)


def exported(model, folder):
    lockstep.export(model, torch.randn(2, 1, 6, 6), folder / "model.pt2")
    return folder / "model.pt2"


def test_writes_in_place_and_a_block_that_is_called_again(new_run, tmp_path):
    flags = dict(model=exported(Looped(), tmp_path), train_steps=3)
    run = new_run(**flags, recompute="blocks.*", print_graphs=True)
    output = run.attempt().expect(0, "backward recomputes 2 modules: blocks.0, blocks.1").out
    assert output.count("recomputed: ") == 3
    assert_identical(run, new_run(**flags).train())


def test_each_block_is_recomputed_when_backward_reaches_it(new_run, tmp_path):
    step = new_run(model=exported(Looped(), tmp_path), recompute=True, own_kernels=False).operators()[1]
    names = [line.split()[0] for line in step if line.startswith("aten::gelu")]
    assert names == ["aten::gelu"] * 3 + ["aten::gelu", "aten::gelu_backward"] * 3


def test_refusals(new_run, tmp_path):
    new_run(recompute="auto").attempt().expect(2, "no repeated blocks")
    new_run(recompute="fc9").attempt().expect(2, "--recompute: 'fc9' matches no module")
    shared = new_run(model=exported(Looped(twice=True), tmp_path), recompute="auto")
    shared.attempt().expect(2, "writes to memory that its module is given twice")
