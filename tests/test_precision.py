"""Mixed precision through fit and export, beside PyTorch's autocast."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lockstep
import zoo
from harness import Run, assert_close
from hugging_face import FAMILIES, pad

BATCH, RATE = 7, 0.1
IN_ORDER = dict(
    shuffle=False,
    global_batch_size=BATCH,
    lr=RATE,
    epochs=1,
    log_steps=1,
    device="cpu",
    nproc=1,
    engine="graph",
)
USUAL = ("deberta", "llama")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def losses_of(run):
    return [line["loss"] for line in run.history if line["event"] == "train"]


def precision_of(run):
    return re.search(r"mixed_precision_dtype: (\w+)", (run.path / "params.yaml").read_text())[1]


def loss_in_pytorch(model, samples, precision=None):
    batch = {
        key: column.float() if column.is_floating_point() else column for key, column in pad(samples).items()
    }
    with torch.autocast("cpu", precision, enabled=precision is not None):
        return model(**batch, **{"return_loss": True} if "CLIP" in type(model).__name__ else {}).loss


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def step_in_pytorch(model, samples, precision=None):
    """The loss, and all gradients as one vector."""
    model = copy.deepcopy(model).float().train()
    loss = loss_in_pytorch(model, samples, precision)
    gradients = torch.autograd.grad(loss, list(trained(model).values()), materialize_grads=True)
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_only_rounds(model, samples, run, before):
    """One step of SGD strays from float32's no further than twice as far as autocast's does."""
    loss, exact = step_in_pytorch(before, samples)
    rounding = (step_in_pytorch(before, samples, torch.bfloat16)[1] - exact).norm()
    weights = run.weights()
    ours = torch.cat([(p.float() - weights[name]).flatten() / RATE for name, p in trained(before).items()])
    assert losses_of(run) == pytest.approx([loss], rel=1e-2)
    assert rounding / 20 < (ours - exact).norm() < 2 * rounding
    assert_close(trained(model), {name: weights[name] for name in trained(model)}, 0)


@pytest.mark.filterwarnings("ignore:a sample's loss depends")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in USUAL else pytest.mark.large) for name in FAMILIES]
)
def test_a_family_trains_and_evaluates_in_bfloat16(name):
    model, data = FAMILIES[name].make().bfloat16(), FAMILIES[name].samples(BATCH)
    before = copy.deepcopy(model)
    run = lockstep.fit(model, data, data, collate_fn=pad, mixed_precision_dtype="bfloat16", **IN_ORDER)
    assert_only_rounds(model, data, run, before)
    before.float().load_state_dict(run.weights())
    expected = loss_in_pytorch(before, data).item() / (BATCH if name == "wav2vec2" else 1)
    assert run.metrics["loss"] == pytest.approx(expected, rel=2e-2)


class ReadsTypes(nn.Module):
    """Under autocast, each line after the first asks a 16-bit activation for its type."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        h = self.first(x)
        shares = h.masked_fill(torch.arange(6) > 3, torch.finfo(h.dtype).min).softmax(1).to(h.dtype)
        pooled = torch.zeros(h.shape, dtype=h.dtype).index_add_(1, torch.arange(6) // 2, h)
        return self.last(shares + pooled.clamp(max=torch.finfo(h.dtype).max))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("through", ["fit", "export"])
def test_a_model_that_reads_an_activations_type(through, precision):
    model, x, y = ReadsTypes(), torch.randn(BATCH, 4), torch.arange(BATCH) % 3
    with torch.autocast("cpu", getattr(torch, precision)):
        expected = F.cross_entropy(model(x), y).item()
    if through == "fit":
        run = lockstep.fit(model, list(zip(x, y, strict=True)), mixed_precision_dtype=precision, **IN_ORDER)
        losses = losses_of(run)
    else:  # in float32, since the export is not told of the precision
        lockstep.export(model, x, "model.pt2")
        flags = dict(model="model.pt2", datadir=zoo.write_arrays(Path("arrays"), x=x, y=y), nproc=None)
        losses = Run(Path("run"), **IN_ORDER | flags, mixed_precision_dtype=precision).train().column("loss")
    assert losses == pytest.approx([expected], rel=1e-2)


def test_a_graph_that_was_traced_under_autocast_is_exact_without_it():
    model, data = ReadsTypes(), [(torch.randn(4), number % 3) for number in range(BATCH)]
    expected = lockstep.fit(copy.deepcopy(model), data, **IN_ORDER).weights()
    lockstep.fit(copy.deepcopy(model), data, mixed_precision_dtype="bfloat16", model_dir="narrow", **IN_ORDER)
    (archive,) = Path("narrow/fit").glob("*-bfloat16.pt2")
    x, y = torch.utils.data.default_collate(data)
    flags = dict(model=archive, datadir=zoo.write_arrays(Path("arrays"), x=x, y=y), nproc=None)
    assert_close(Run(Path("run"), **IN_ORDER | flags).train().weights(), expected, 0)


class Positions(nn.Module):
    """On a GPU, autocast's layer norm gives float32, and so these positions are exact."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 3), nn.LayerNorm(3)

    def forward(self, x):
        h = self.norm(self.first(x))
        return h + (torch.arange(1000, 1003, dtype=h.dtype) - 1000)


def test_a_type_that_is_float32_under_a_gpus_autocast_is_float32_in_the_graph():
    model, x, y = Positions(), torch.randn(BATCH, 4), torch.arange(BATCH) % 3
    expected = F.cross_entropy(model(x), y).item()
    run = lockstep.fit(model, list(zip(x, y, strict=True)), mixed_precision_dtype="bfloat16", **IN_ORDER)
    assert losses_of(run) == pytest.approx([expected], rel=1e-2)


def test_what_a_lora_layer_adds_stays_in_16_bits(with_test_trainer):
    import peft

    adapters = peft.LoraConfig(r=2, target_modules="all-linear")
    model = peft.get_peft_model(FAMILIES["llama"].make().bfloat16(), adapters)
    with_test_trainer(TEST_OPERATORS=Path.cwd())
    data = FAMILIES["llama"].samples(BATCH)
    lockstep.fit(model, data, collate_fn=pad, mixed_precision_dtype="bfloat16", **IN_ORDER)
    gates = re.findall(r"^aten::silu (\w+)\[", Path("0-0.txt").read_text(), re.MULTILINE)
    assert set(gates) == {"BFloat16"}


def test_a_16_bit_model_computes_in_its_type_where_that_is_fast_and_a_resume_keeps_the_choice(
    with_test_trainer,
):
    data = [(torch.randn(4), number % 3) for number in range(BATCH)]

    def precision(dtype, folder, **settings):
        torch.manual_seed(0)
        model = nn.Linear(4, 3).to(dtype)
        return precision_of(lockstep.fit(model, data, model_dir=folder, **IN_ORDER | settings))

    is_fast = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    assert precision(torch.bfloat16, "here") == ("bfloat16" if is_fast else "none")
    with_test_trainer(TEST_FAST_TYPES=0)
    assert precision(torch.bfloat16, "slow") == "none"
    with_test_trainer(TEST_FAST_TYPES=1)
    assert precision(torch.bfloat16, "slow", epochs=2) == "none"
    assert precision(torch.bfloat16, "fast") == "bfloat16"
    assert precision(torch.float16, "half") == "float16"
    assert precision(torch.bfloat16, "asked", mixed_precision_dtype="none") == "none"
    assert precision(torch.float32, "wide") == "none"
    with_test_trainer(TEST_FAST_TYPES=0)
    assert precision(torch.bfloat16, "fast", epochs=2) == "bfloat16"


class Head(nn.Module):
    """One feature is large, as some of GPT-2's are."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 8, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def test_in_float16_the_heads_gradient_is_summed_in_float32():
    """Summed over the 1,024 labels it is 179,200, and over float16's largest number."""
    data = [{"x": torch.tensor([200.0, 1.0]).repeat(256, 1), "labels": torch.zeros(256).long()}] * 4
    settings = IN_ORDER | dict(mixed_precision_dtype="float16", loss_scale=1, print_graphs=True)
    run = lockstep.fit(Head(), data, **settings)
    assert "lockstep::linear_cross_entropy" in (run.path / "logs/trainer.log").read_text()
    gradient = (torch.full([8], 1 / 8) - F.one_hot(torch.tensor(0), 8))[:, None] * torch.tensor([200.0, 1.0])
    assert_close(run.weights(), {"head.weight": -RATE * gradient}, 1e-2)


def test_a_run_that_was_traced_in_float32_resumes_under_mixed_precision(monkeypatch):
    """The last release traced every model so, and its archives' names had another key."""
    model, data = ReadsTypes(), [(torch.randn(4), number % 3) for number in range(BATCH)]
    settings = IN_ORDER | dict(mixed_precision_dtype="bfloat16", model_dir="run")
    with monkeypatch.context() as patch:
        patch.setattr(lockstep._graph_call, "expected_autocast", lambda *_: None)
        lockstep.fit(copy.deepcopy(model), data, **settings)
    next(Path("run/fit").glob("*.pt2")).rename("run/fit/model-0123456789ab-0123456789ab.pt2")
    run = lockstep.fit(model, data, **settings | dict(epochs=2))
    assert len(losses_of(run)) == 2
    assert (
        len({json.loads(path.read_text())["model_fingerprint"] for path in run.path.rglob("manifest.json")})
        == 1
    )
