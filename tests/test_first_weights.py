"""--init_checkpoint."""

import itertools

import pytest
import torch
import torchvision
from safetensors.torch import save_file

from harness import assert_close, write_images


def test_init_checkpoint_can_leave_out_a_head(new_run, tmp_path):
    model = torchvision.models.resnet18()
    save_file(
        {name: tensor.half() if tensor.dim() else tensor for name, tensor in model.state_dict().items()},
        tmp_path / "w.safetensors",
    )
    write_images(tmp_path / "data", (8, 8, 3), train=16, test=2)
    run = new_run(
        model="resnet18",
        channels=3,
        dtype="float32",
        train_steps=1,
        init_checkpoint=tmp_path / "w.safetensors",
        freeze="layer*",
    )
    run.attempt().expect(2, "fc.weight is [1000, 512], not [10, 512]", "--init_exclude")
    run.attempt(init_exclude="head").expect(2, "'head' matches no tensor")
    weights = run.train(init_exclude="fc").weights()
    assert torch.equal(weights["layer4.1.conv2.weight"], model.layer4[1].conv2.weight.half().float())
    assert weights["fc.weight"].std() > 0.01


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_init_checkpoint_takes_a_wrapped_module_in_float8(prefix, new_run, tmp_path):
    kinds = itertools.cycle([torch.float8_e4m3fn, torch.float8_e5m2])
    weights = {
        name: tensor.to(next(kinds)) for name, tensor in new_run(train_steps=1).train().weights().items()
    }
    save_file({prefix + name: tensor for name, tensor in weights.items()}, tmp_path / "w.safetensors")
    run = new_run(init_checkpoint=tmp_path / "w.safetensors", lr=0, train_steps=1).train()
    assert_close(run.weights(), {name: tensor.double() for name, tensor in weights.items()}, 0)
