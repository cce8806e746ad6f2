"""--compile: blocks that run as code from AOTInductor. The tests share one cache."""

import copy
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import lockstep
import oracle
from harness import DEVICE, assert_close, assert_identical, wait_for
from lockstep._inductor.partition import partitioned

COMPILING = "with TorchInductor"
INTERPRETED = "--compile leaves to the interpreter"
SECONDS = 400
# These tests compile for half a minute each on two cores. gpu-check must run them, and leaves out large ones.
large_on_a_cpu = pytest.mark.large if DEVICE == "cpu" else lambda test: test


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(lockstep.__file__).parents[1]), prepend=os.pathsep)
        patch.setenv("AOTI_RUNTIME_CHECK_INPUTS", "1")  # their types, sizes and strides
        yield dict(compile=True, python=sys.executable, cache_dir=tmp_path_factory.mktemp("code"))


def exported(model, folder):
    lockstep.export(model, torch.randn(2, 1, 6, 6), folder / "model.pt2")
    return dict(model=folder / "model.pt2", device=DEVICE, mode="train")


def train(run, ranks=1, **changes):
    return run.attempt(ranks, timeout=SECONDS, **changes).expect(0).out


class Residual(nn.Module):
    """It writes to its input, and to a buffer that it reads. The loss ignores its second result.

    The gradient of weight normalisation is an operator that generated code calls through the dispatcher.
    """

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.aside = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Linear(6, 1)
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
        self.register_buffer("gain", torch.ones(4, 1, 1))

    def forward(self, x):
        x += 1
        y = self.norm(self.conv(x)) * self.gain.clone()
        if self.training:
            self.gain.mul_(0.9)
        gate, value = (self.mix(y).transpose(1, 3) * 2).chunk(2, 1)
        return x + torch.cat([gate * value.sin(), gate], 1).transpose(1, 3), self.aside(y)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, 4, 1), nn.Linear(144, 10)
        self.blocks = nn.ModuleList(Residual() for _ in range(3))
        self.blocks[2].conv.weight = self.blocks[0].conv.weight

    def forward(self, images):
        x, asides = self.stem(images), []
        for block in self.blocks:
            x, aside = block(x)
            asides.append(aside)
        return self.head(x.flatten(1)), *asides


@large_on_a_cpu
def test_batch_norm_tied_weights_and_writes_in_place_equal_pytorch(new_run, data, compiled, tmp_path):
    model = Convolutional()
    run = new_run(**exported(model, tmp_path), **compiled, shuffle=False, train_steps=9, weight_decay=0.1)
    output = train(run, print_graphs=True)
    assert f"compiling 1 block {COMPILING}" in output
    assert output.rpartition("compiled graph after inductor")[2].count("= lockstep::compiled.") >= 3
    assert (output.count(COMPILING), INTERPRETED in output) == (1, False)

    x, y = oracle.normalise(data[0]), torch.from_numpy(data[1])
    optimizer = torch.optim.SGD(model.double().parameters(), 0.05, 0.9, weight_decay=0.1)
    oracle.fit(model, optimizer, (x, y), lambda outputs, labels: F.cross_entropy(outputs[0], labels), 9)
    assert_close(run.weights(), model.state_dict())


class Attending(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.qkv, self.drop = nn.LayerNorm(6), nn.Linear(6, 18), nn.Dropout(dropout)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 3)).permute(2, 0, 3, 1, 4)
        return x + self.drop(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self, dropout=0.0, window=None):
        super().__init__()
        self.stem, self.head, self.window = nn.Linear(6, 6), nn.Linear(6, 10), window
        self.blocks = nn.ModuleList(Attending(dropout) for _ in range(2))

    def forward(self, rows):
        places = torch.arange(rows.size(2), device=rows.device)
        mask = places[:, None] >= places
        if self.window:
            mask = mask & (places[:, None] - places < self.window)
        x = self.stem(rows[:, 0])
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x.mean(1))


@pytest.fixture
def decoder(new_run, tmp_path):
    """Only a CPU's generated code draws LibTorch's masks, and Lockstep's own kernels do not."""
    flags = exported(Decoder(0.3 * (DEVICE == "cpu")), tmp_path) | dict(train_steps=8, drop_last=True)
    return lambda **changes: new_run(**flags | changes)


def test_two_ranks_compile_once_without_an_alarm_and_equal_the_interpreter(decoder, compiled, tmp_path):
    run = decoder(**compiled)
    output = train(run, 2, collective_timeout=5 if DEVICE == "cpu" else 60)
    assert "compiled 1 of 1" in output
    assert_close(run.weights(), decoder(own_kernels=False).train(2).weights())

    # With the code in the cache, a restart needs no Python.
    stopped = decoder(**compiled | dict(python="no-such-python")).train(2, train_steps=3)
    assert COMPILING not in train(stopped, 2)
    assert_identical(stopped, run)


@large_on_a_cpu
def test_accumulation_recomputation_and_arrays(decoder, compiled):
    flags = dict(accumulation_steps=2, lr=[0.05, 0.02], fusion="off")
    kept, recomputed = decoder(**compiled, **flags), decoder(**compiled, **flags, recompute="auto")
    train(kept)
    assert COMPILING not in train(recomputed)
    assert_identical(recomputed, kept, 1)
    assert_close(kept.weights(1), decoder(**flags, own_kernels=False).train().weights(1))


@pytest.mark.parametrize("first", [True, False])
def test_a_resume_may_turn_it_on_or_off(first, decoder, compiled):
    run = decoder(accumulation_steps=2)
    starts = [compiled, dict(own_kernels=False)][:: 1 if first else -1]
    train(run, **starts[0], train_steps=4)
    assert "resuming" in train(run, **starts[1])
    assert_close(run.weights(), decoder(accumulation_steps=2, own_kernels=False).train().weights())


@large_on_a_cpu
def test_mixed_precision_rounds_as_little_as_the_interpreter(decoder, compiled):
    def gradients(**flags):
        run = decoder(lr=0, train_steps=4, **flags)
        train(run)
        return torch.cat(
            [value.flatten() for name, value in sorted(run.optimizer_state().items()) if "momentum" in name]
        )

    exact = gradients(own_kernels=False, dtype="float32", tf32=False)
    mixed = dict(dtype="float32", mixed_precision_dtype="bfloat16")
    error, interpreters = (
        (gradients(**mixed, **flags) - exact).norm() for flags in (compiled, dict(own_kernels=False))
    )
    assert interpreters / 10 < error < 2 * interpreters


@large_on_a_cpu
@pytest.mark.filterwarnings("ignore:a sample's output depends")  # on padding, of which it gets none
def test_lengths_that_vary_and_a_mask_that_is_causal_only_for_the_short(compiled, tmp_path):
    model = Decoder(window=5).double()
    expected = copy.deepcopy(model)
    lengths = [length for length in (9, 3, 12, 4, 7, 9) for _ in range(4)]
    data = [(torch.randn(1, length, 6).double(), length % 10) for length in lengths]
    settings = dict(
        shuffle=False, global_batch_size=4, lr=0.1, epochs=1, nproc=1, device=DEVICE, group_by_length=False
    )

    def collate(items):
        rows = nn.utils.rnn.pad_sequence([rows[0] for rows, _ in items], batch_first=True)
        return rows[:, None], torch.tensor([label for _, label in items])

    lockstep.fit(
        model,
        data,
        collate_fn=collate,
        compile=True,
        cache_dir=compiled["cache_dir"],
        model_dir=tmp_path,
        **settings,
    )
    log = "".join(path.read_text() for path in tmp_path.glob("logs/*"))
    assert (log.count(COMPILING), INTERPRETED in log) == (2, False)  # with a mask, and without

    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for first in range(0, len(data), 4):
        optimizer.zero_grad()
        rows, labels = collate(data[first : first + 4])
        F.cross_entropy(expected(rows), labels).backward()
        optimizer.step()
    assert_close(model.state_dict(), expected.state_dict())


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 6, batch_first=True), nn.Linear(6, 10)

    def forward(self, images):
        x = self.lstm(images[:, 0])[0].sum(1)
        ignored = torch.special.zeta(x * x + 2, 1)  # which has no derivative
        rows = x.index_select(0, torch.where(x[:, 0] > x[:, 0].mean())[0])
        return self.head(x * rows.sum(0).tanh()), ignored


@large_on_a_cpu
def test_what_cannot_be_compiled_is_named_and_interpreted(new_run, compiled, tmp_path):
    flags = exported(Untraceable(), tmp_path) | dict(train_steps=5)
    run = new_run(**flags, **compiled)
    lines = [line for line in train(run).splitlines() if INTERPRETED in line]
    known, tried = lines
    assert "aten::lstm.input in 'lstm', aten::where" in known
    assert "the derivative for 'zeta' is not implemented" in tried
    assert_close(run.weights(), new_run(**flags).train().weights())


class PrintsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        torch.ops.aten._print("a side effect")
        return gradient * 2


def prints_in_forward(x):
    torch.ops.aten._print("a side effect")
    return x * 2


@pytest.mark.parametrize("block", [prints_in_forward, PrintsInBackward.apply], ids=["forward", "backward"])
def test_a_block_with_a_side_effect_is_not_compiled(block):
    with FakeTensorMode(shape_env=ShapeEnv()), pytest.raises(ValueError, match="has a side effect"):
        partitioned(lambda x: [block(x)], [torch.empty(3, requires_grad=True)])


class Strided(Decoder):
    def forward(self, rows):
        return super().forward(rows.as_strided(rows.shape, (36, 36, 1, 6)))


def test_a_model_that_reads_strides_is_interpreted(new_run, compiled, tmp_path):
    output = train(new_run(**exported(Strided(), tmp_path), **compiled, train_steps=1))
    assert (f"{INTERPRETED} the whole model" in output, COMPILING in output) == (True, False)


def test_refusals(decoder, compiled, tmp_path):
    run = decoder(**compiled | dict(cache_dir=tmp_path / "empty"))
    run.attempt(python="no-such-python").expect(2, "--compile can't run no-such-python", "--python names")
    run.attempt(env={"CXX": "no-such-compiler"}).expect(2, "no C++ compiler", "CXX")
    run.attempt(lr=[0.1, 0.2], fusion="on").expect(2, "--compile", "fusion")


def test_a_killed_rank_leaves_no_compiler_and_no_broken_cache(decoder, compiled, tmp_path):
    run = decoder(**compiled | dict(cache_dir=tmp_path / "empty"))
    with run.start() as job:
        wait_for(lambda: list((tmp_path / "empty").glob("compiled/*/forward")), SECONDS)
        os.kill(job.process.pid, signal.SIGKILL)
        wait_for(lambda: not job.members(), 10)
    assert not list((tmp_path / "empty").glob("compiled/*/manifest.json"))


@pytest.mark.large
@pytest.mark.parametrize("name", ["resnet", "vit", "gpt2", "rotary", "masked"])
def test_imported_models_equal_the_interpreter(name, imports, compiled):
    flags = dict(dropout=0.0, dtype="float64", device=DEVICE, mode="train", epochs=1)
    run = imports.run(name, **flags, **compiled)
    assert (INTERPRETED in train(run, 2)) == (name == "masked")
    # Llama computes its norms and angles in float32 whatever its weights are.
    assert_close(
        run.weights(), imports.run(name, **flags).train(2).weights(), 1e-6 if name == "rotary" else 1e-8
    )
