"""Well-known models, exported unchanged: PyTorch's loss and gradients, and weights that load back."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import lockstep
import zoo
from harness import Run, assert_close

# Large enough that no BatchNorm sees only the three samples, which would blow up rounding errors.
SIDES = {
    "alexnet": 64,
    "densenet121": 32,
    "inception_v3": 139,
    "resnet50": 96,
    "vgg11_bn": 32,
    "convnext_tiny": 32,
}


def without_chance(model):
    for part in model.modules():
        if isinstance(part, nn.Dropout | torchvision.ops.StochasticDepth):
            part.p = 0.0
    return model.double()


def compare(model, inputs, loss_of, tmp_path, **flags):
    """One step at a rate of 1 leaves the weights less their gradients."""
    lockstep.export(model, inputs, tmp_path / "model.pt2")
    arrays = {"labels": torch.tensor([0, 2, 1])} | inputs
    run = Run(
        tmp_path / "run",
        model=tmp_path / "model.pt2",
        datadir=zoo.write_arrays(tmp_path / "arrays", **arrays),
        dtype="float64",
        device="cpu",
        shuffle=False,
        lr=1,
        momentum=0,
        train_steps=1,
        **flags,
    ).train()
    loss = loss_of(model, arrays["labels"])
    loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert run.column("loss") == pytest.approx([loss.item()], abs=1e-8)
    assert_close(run.weights(), model.state_dict())
    model.load_state_dict(run.weights(), strict=True)


@pytest.mark.parametrize(
    "name", ["squeezenet1_1", "vit", *(pytest.param(name, marks=pytest.mark.large) for name in SIDES)]
)
def test_torchvision(name, tmp_path):
    if name == "vit":
        model = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3)
        nn.init.normal_(model.heads.head.weight)  # zeros would hide all other gradients
    else:
        extra = {"aux_logits": False, "init_weights": False} if name == "inception_v3" else {}
        model = torchvision.models.get_model(name, num_classes=3, **extra)
    side = SIDES.get(name, 32)
    x = torch.randn(3, 3, side, side).double()
    argument = "input" if isinstance(model, nn.Sequential) else "x"
    compare(without_chance(model), {argument: x}, lambda model, y: F.cross_entropy(model(x), y), tmp_path)


@pytest.mark.parametrize("own_loss", [False, True])
def test_hugging_face_text_classifier(own_loss, tmp_path):
    import transformers

    config = transformers.DistilBertConfig(
        vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32, num_labels=3, attention_dropout=0
    )
    model = without_chance(transformers.DistilBertForSequenceClassification(config))
    inputs = {
        "input_ids": torch.randint(50, (3, 7)),
        "attention_mask": (torch.arange(7) < torch.tensor([[7], [3], [5]])).long(),
    }
    labels = {"labels": torch.tensor([0, 2, 1])} if own_loss else {}
    compare(model, inputs | labels, lambda model, y: model(**inputs, labels=y).loss, tmp_path)
