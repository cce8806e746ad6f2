"""Mixup and CutMix."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import TensorDataset

import lockstep
import oracle
from bench import models
from harness import assert_close
from on_disk import put, put_arrays, put_images

MIXING = dict(mixup=0.8, cutmix=1)


def mixed(images, partners, plans):
    """Images [N, C, H, W], and each one's own share by its pixels."""
    images, shares = images.clone(), []
    for image, partner, (_, blend, *box) in zip(images, partners, plans[:, 0].tolist(), strict=True):
        top, bottom, left, right = map(int, box)
        share = torch.full(image.shape[-2:], blend, dtype=torch.float64)
        share[top:bottom, left:right] = 0
        image.copy_(share * image + (1 - share) * partner)
        shares.append(share.mean())
    return images, torch.stack(shares).unsqueeze(1)


def train_on(batches, model, prepare, loss_of, classes=10):
    optimizer = optim.SGD(model.parameters(), 0.05, 0.9)
    for own, partners, partner_targets, plans, targets in batches:
        images, shares = mixed(prepare(own), prepare(partners), plans)
        one_hot = [F.one_hot(t, classes) if classes else t for t in (targets, partner_targets)]
        optimizer.zero_grad()
        loss_of(model(images), shares * one_hot[0] + (1 - shares) * one_hot[1]).backward()
        optimizer.step()


def test_it_is_pytorch_on_the_mixed_batches_on_any_ranks(new_run, tmp_path):
    model = models.Mlp([36, 256, 128, 10]).double()
    flags = (
        MIXING
        | dict(label_smoothing=0.1, flip=True)
        | oracle.starting_from(model, tmp_path)
        | dict(shuffle=True)
    )
    run = new_run(**flags)
    train_on(
        run.batches(),
        model,
        lambda pixels: oracle.normalise(pixels.numpy()),
        nn.CrossEntropyLoss(label_smoothing=0.1),
    )
    assert_close(run.weights(), model.state_dict())
    for changes in (dict(batch_size=2), dict(device_data=True)):
        assert_close(new_run(**flags, **changes).train(3).weights(), model.state_dict())


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_arrays_with_several_labels(layout, new_run, tmp_path):
    random, last = np.random.default_rng(0), layout == "NHWC"
    put_arrays(
        tmp_path / "set",
        x=random.random((24, 6, 5, 3) if last else (24, 3, 6, 5)),
        y=random.integers(2, size=(24, 4)),
    )
    model = models.Mlp([90, 256, 128, 4]).double()
    run = new_run(
        datadir=tmp_path / "set", image_size=None, **MIXING, **oracle.starting_from(model, tmp_path)
    )
    to_planes, back = ((0, 3, 1, 2), (0, 2, 3, 1)) if last else [(0, 1, 2, 3)] * 2
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].permute(back))
    train_on(
        run.batches(),
        model,
        lambda x: x.double().permute(to_planes),
        F.binary_cross_entropy_with_logits,
        classes=0,
    )
    assert_close(run.weights(), model.state_dict())


@pytest.mark.parametrize("alpha", [0.2, 3])
def test_weights_and_rectangles_are_distributed_as_torchvisions(alpha, new_run, tmp_path):
    from scipy import stats
    from torchvision.transforms import v2

    put_arrays(tmp_path / "set", x=np.zeros((2000, 20, 12), "float32"), y=np.arange(2000) % 2)
    flags = dict(
        datadir=tmp_path / "set", image_size=None, global_batch_size=2000, train_steps=1, mode="train"
    )
    ((*_, plans, _),) = new_run(**flags, mixup=[alpha, 0, alpha], cutmix=[0, alpha, alpha]).batches()
    assert stats.kstest(plans[:, 0, 0], stats.beta(alpha, alpha).cdf).pvalue > 0.01
    cutmix = v2.CutMix(alpha=float(alpha), num_classes=2)
    theirs = [cutmix.make_params([torch.zeros(1, 1, 20, 12)])["lam_adjusted"] for _ in range(2000)]
    assert stats.ks_2samp(plans[:, 1, 0].round(decimals=9), np.round(theirs, 9)).pvalue > 0.01
    assert (plans[:, 2, 3] > 0).double().mean() == pytest.approx(0.5, abs=0.04)


def test_partners_and_plans_follow_from_the_seed_the_epoch_and_the_sample(new_run):
    def by_sample(**flags):
        batches = new_run(**MIXING, train_steps=None, epochs=2, **flags).named_batches()
        ids, partners, plans = (
            torch.cat([batch[name] for batch in batches]).view(2, 101, -1)
            for name in ("sample_ids", "partner", "mixing_plans")
        )
        return torch.cat([partners[..., -1:], plans], 2).take_along_dim(ids.argsort(1), 1)

    usual = by_sample()
    assert sorted(usual[0, :, 0].tolist()) == list(range(101))
    assert torch.equal(by_sample(global_batch_size=50, shuffle=False), usual)
    for other in (usual[1], by_sample(seed=2)[0]):
        assert (other[:, :2] == usual[0, :, :2]).double().mean() < 0.1


def test_a_bad_partner_leaves_its_sample_unmixed(new_run, tmp_path):
    put_images(tmp_path / "set", "train/{name}/{number}.png")
    put(tmp_path / "set/train/ant/0.png", b"damaged")
    flags = dict(datadir=tmp_path / "set", mode="train", train_steps=1, skip_bad_files=True)
    assert len(new_run(**flags, **MIXING).batches()[0][0]) == 11


def test_fit_mixes_a_data_set_for_a_model_with_a_cross_entropy_of_its_own(tmp_path):
    images, labels = torch.randn(24, 2, 6, 5, dtype=torch.float64), torch.arange(24) % 3
    labels[5] = -100
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(48, 3)).double()
    flags = MIXING | dict(lr=0.05, global_batch_size=8, epochs=2, num_workers=1)

    def fit(name, **own):
        twin = copy.deepcopy(model)
        lockstep.fit(twin, TensorDataset(images, labels), model_dir=tmp_path / name, **flags | own)
        return twin.state_dict()

    expected = fit("plain", label_smoothing=0.1, nproc=1)
    assert_close(fit("own", loss=nn.CrossEntropyLoss(label_smoothing=0.1), nproc=2), expected)
    with pytest.raises(lockstep.TrainingError, match="cross-entropy without class weights"):
        fit("weighted", loss=nn.CrossEntropyLoss(torch.rand(3).double()), nproc=1)


@pytest.mark.parametrize("flags", [MIXING, {}], ids=["mixed", "plain"])
def test_evaluation_may_have_another_image_size(flags, tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    small, large = (TensorDataset(torch.randn(8, 2, side, side), torch.arange(8) % 3) for side in (6, 9))
    run = lockstep.fit(model, small, large, **flags, epochs=1, nproc=1, model_dir=tmp_path / "run")
    assert run.metrics["count"] == 8
    assert ("mixed in pairs" in (run.path / "logs/trainer.log").read_text()) == bool(flags)


def test_what_is_no_image_is_refused(new_run, tmp_path):
    put_arrays(tmp_path / "set", x=np.zeros((4, 5), "float32"), y=np.arange(4) % 2)
    run = new_run(datadir=tmp_path / "set", image_size=None)
    run.attempt(cutmix=1).expect(2, "--cutmix takes images")
    run.attempt(mixup=1, task="regression").expect(2, "--mixup has no effect with --task regression")
