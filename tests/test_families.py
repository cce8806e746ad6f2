"""Today's families of models get our kernels and fused operators, and keep PyTorch's gradients."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lockstep
import zoo
from bench.family_models import Supervised, UNet
from harness import Run, assert_close

IDS, TOKENS, SIDE = 50, 67, 40  # enough elements for the fused normalisations


def from_timm(name, side=SIDE, **options):
    import timm

    model = Supervised(timm.create_model(name, num_classes=3, **options))
    return model, dict(pixels=torch.randn(4, 3, side, side).double(), labels=torch.tensor([0, 2, 1, 1]))


def from_transformers(name, **options):
    import transformers

    kind = getattr(transformers, name)
    sizes = dict(
        vocab_size=IDS, hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=24
    )
    ids = torch.randint(IDS, (4, TOKENS))
    mask = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [3], [17], [9]])).long()
    labels = torch.tensor([0, 1, 1, 0]) if name.endswith("Classification") else ids.clone()
    model = kind(kind.config_class(use_cache=False, **sizes | options))
    return model, dict(input_ids=ids, attention_mask=mask, labels=labels)


def unet():
    data = dict(pixels=torch.randn(4, 3, 24, 24).double(), labels=torch.randint(3, (4, 24, 24)))
    return Supervised(UNet((32, 48), 3)), data


class Handwritten(nn.Module):
    """As such formulas are written outside Transformers, and near misses that must stay as they are."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(5, 8), nn.Linear(8, 3)
        self.gain, self.rows = nn.Parameter(torch.rand(8)), nn.Parameter(torch.rand(6, 1))
        self.register_buffer("angles", torch.randn(6, 8))

    def forward(self, x, labels):
        x = self.embed(x)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.01) * self.gain
        x = torch.rsqrt(x.pow(2).mean(2, keepdim=True) + 0.01) * x * self.rows
        x = x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.01)
        x = x * 0.5 * (1.0 + torch.erf(x / 2**0.5))
        cos, sin = self.angles.cos(), self.angles.sin()
        x = x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin
        x = x * cos + torch.cat([-x[..., 3:], x[..., :3]], -1) * sin
        x = x * cos + torch.cat([-x[..., :4], x[..., 4:]], -1) * sin
        x = x * cos + torch.cat([-x[:, 3:], x[:, :3]], 1) * sin
        turned = torch.cat([-x[..., 4:], x[..., :4]], -1) * sin
        turned[:, 0] = 0
        x = x * cos + turned
        with torch.no_grad():
            fixed = x[:, 0:]
        x = x + fixed
        return {"loss": F.cross_entropy(self.head(x.mean(1)), labels)}


class OneToken(nn.Module):
    """Reads one token of two branches, with operands that are broadcast. The others need all their tokens."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(6))
        self.places, self.gain = nn.Parameter(torch.rand(6, 5)), nn.Parameter(torch.rand(5))

    def forward(self, x, labels):
        x = self.layers[0](x)
        last = self.layers[1](x) * self.gain.sigmoid() + self.places + x.mean(1, keepdim=True)
        third = F.layer_norm(self.layers[2](F.layer_norm(x, (6, 5))), (5,))
        two = self.layers[3](x)
        across = F.group_norm(self.layers[4](x), 2)
        feature = self.layers[5](x)[:, :5, 1]
        dotted = F.linear(x[:, :, None] * self.places[:5], self.gain)[:, 2]
        logits = last[:, -1] + third[:, 2] + two[:, 0] * two[:, 1] + across[:, 3] + feature + dotted
        return {"loss": F.cross_entropy(logits, labels)}


class SpelledAttention(nn.Module):
    """Four usual forms, two that overlap, and then some that must stay as they are."""

    def __init__(self):
        super().__init__()
        self.qkv, self.bias = nn.Linear(5, 24), nn.Parameter(torch.rand(2, 6, 6))
        self.register_buffer("future", torch.ones(6, 6).tril() == 0)

    def forward(self, x, labels):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)

        def scores():
            return q @ k.transpose(-2, -1)

        v = F.softmax((scores() / 3).masked_fill(self.future, -torch.inf), dim=-1) @ v
        v = (scores() * 0.3 + self.bias).softmax(3) @ v + q
        v = (q @ k.mT).softmax(-1) @ v + (k @ q.permute(0, 1, 3, 2)).softmax(-1) @ v
        v = (scores().softmax(-1) @ (q @ k.transpose(2, 3)).transpose(2, 3)).softmax(-1) @ v + q
        v = scores().softmax(2) @ v
        v = scores().masked_fill(self.future, -2).softmax(-1) @ v + q
        v = (scores() + self.future).softmax(-1) @ v + k
        v = (scores() * self.bias).softmax(-1) @ v + q
        v = (q @ k[:, :1].transpose(2, 3)).softmax(-1) @ v + k
        shared = scores().softmax(-1)
        return {"loss": F.cross_entropy((shared @ v + shared[..., :4]).sum((1, 2)), labels)}


def handwritten(kind):
    return kind(), dict(x=torch.randn(4, 6, 5).double(), labels=torch.tensor([0, 2, 1, 1]))


def large(*case):
    return pytest.param(*case, marks=pytest.mark.large)


NO_DROPOUT = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
STAGES = dict(depths=(1, 1, 1, 1), dims=(16, 24, 32, 40))
# Each with patterns of its compiled graph, and how often they occur there, or None for at least once.
FAMILIES = {
    "bottleneck": (
        lambda: from_timm("resnet14t", 72, channels=(8, 16, 24, 32)),
        {r"batch_norm\+add\+relu": 4, "aten::(batch_norm|relu)": 0},
    ),
    "excitation": (
        lambda: from_timm("test_efficientnet", 72),
        {r"batch_norm\+silu": None, r"sigmoid\+mul": 0, r"lockstep::mul": None, "aten::(batch_norm|silu)": 0},
    ),
    "convnext": (
        lambda: from_timm("convnext_tiny", ls_init_value=0.5, **STAGES),
        {r"mul\+add": 4, "aten::(layer_norm|gelu|dropout)": 0},
    ),
    "vit": (
        lambda: from_timm("vit_tiny_patch16_224", img_size=SIDE, patch_size=4, embed_dim=48, depth=2),
        {r"attention\(\[%\d+\]": 2, "aten::narrow": 2, "aten::(unbind|layer_norm|gelu|dropout)": 0},
    ),
    "llama": (
        lambda: from_transformers("LlamaForCausalLM", num_key_value_heads=2),
        {
            "::rotary": 4,
            "rms_norm": 5,
            r"silu\+mul": 2,
            r"%\d+, %\d+, %\d+ = lockstep::linear": 2,
            "aten::expand.*self_attn": 0,
        },
    ),
    "bert": (
        lambda: from_transformers("BertForSequenceClassification", **NO_DROPOUT),
        {
            "lockstep::attention": 2,
            "aten::narrow": 2,
            r"%\d+, %\d+, %\d+ = lockstep::linear": 2,
            "aten::layer_norm": 0,
        },
    ),
    "unet": (unet, {r"group_norm\+silu": 6}),
    "spelled_attention": (lambda: handwritten(SpelledAttention), {"lockstep::attention": 5, "softmax": 7}),
    "one_token": (lambda: handwritten(OneToken), {"aten::narrow": 3}),
    "handwritten": (
        lambda: handwritten(Handwritten),
        {"rms_norm": 2, "rsqrt": 1, "erf": 0, "::rotary": 1, "aten::cat": 4},
    ),
}
MORE = {
    "mobilenet_v2": lambda: from_timm("mobilenetv2_035", 96),
    "mobilenet_v3": lambda: from_timm("mobilenetv3_small_050", 96),
    "resnext": lambda: from_timm("seresnext26d_32x4d", 96),
    "regnet": lambda: from_timm("regnety_002", 96),
    "convnext_v2": lambda: from_timm("convnextv2_atto", **STAGES),
    "swin": lambda: from_timm(
        "swin_tiny_patch4_window7_224",
        56,
        img_size=56,
        depths=(2, 2),
        num_heads=(2, 4),
        embed_dim=16,
        drop_path_rate=0,
    ),
    "qwen": lambda: from_transformers("Qwen3ForCausalLM", num_key_value_heads=1, head_dim=8),
    "neox": lambda: from_transformers("GPTNeoXForCausalLM"),
    "eager": lambda: from_transformers(
        "BertForSequenceClassification", attn_implementation="eager", **NO_DROPOUT
    ),
    "gemma": lambda: from_transformers("GemmaForCausalLM", num_key_value_heads=2, head_dim=8),
}
CASES = FAMILIES | {name: (make, {}) for name, make in MORE.items()}


def one_step(model, data, folder):
    lockstep.export(model, data, folder / "model.pt2")
    files = dict(model=folder / "model.pt2", datadir=zoo.write_arrays(folder / "arrays", **data))
    recipe = dict(task="custom", shuffle=False, lr=1, momentum=0, train_steps=1)
    return Run(folder / "run", **files, **recipe, dtype="float64", device="cpu", print_graphs=True)


def assert_one_step_from(run, model, data):
    model(**data)["loss"].backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert_close(run.weights(), model.state_dict())


@pytest.mark.parametrize("name", [*FAMILIES, *map(large, MORE)])
def test_one_step_at_a_rate_of_one_leaves_the_weights_less_pytorchs_gradients(name, tmp_path):
    make, expected = CASES[name]
    model, data = make()
    run = one_step(model.double(), data, tmp_path)
    graph = re.split(r"training graph (?:as given|after \w+):\n", run.attempt().expect(0).out)[-1]
    for pattern, count in expected.items():
        found = len(re.findall(pattern, graph.partition("\nreturn ")[0]))
        assert found > 0 if count is None else found == count, (pattern, found, graph)
    assert_one_step_from(run, model, data)


class MakesItsMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(5, 12)

    def forward(self, x, labels):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        weights = (q @ k.transpose(2, 3) + torch.full((TOKENS, TOKENS), -torch.inf).triu(1)).softmax(-1)
        return {"loss": F.cross_entropy((weights @ v).mean((1, 2)), labels)}


def test_a_float32_mask_holds_in_float64(tmp_path):
    model, data = MakesItsMask(), dict(x=torch.randn(4, TOKENS, 5), labels=torch.tensor([0, 2, 1, 1]))
    run = one_step(model, data, tmp_path)
    run.attempt().expect(0, "lockstep::attention")
    assert_one_step_from(run, model.double(), data | dict(x=data["x"].double()))
