"""Colour jitter, TrivialAugment and random erasing, against torchvision's operators."""

import collections
import functools
import itertools

import numpy as np
import pytest
import torch

from on_disk import put_arrays

HEIGHT = 24


@pytest.fixture(scope="module")
def transforms():
    from torchvision import transforms  # which takes seconds

    return transforms


@pytest.fixture
def retouched(new_run, tmp_path):
    """One image [C, H, W], and what the loader makes of `count` copies."""

    def read(count, channels=3, **flags):
        image = torch.randint(
            20, 200, (channels, HEIGHT, HEIGHT), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
        )
        put_arrays(
            tmp_path / "set",
            x=image.permute(1, 2, 0).expand(count, -1, -1, -1).numpy(),
            y=np.arange(count) % 2,
        )
        usual = dict(
            datadir=tmp_path / "set", image_size=HEIGHT, channels=channels, mode="train", hidden_sizes=1
        )
        return image, new_run(**usual, global_batch_size=count, train_steps=1, **flags).batches()[0][
            0
        ].permute(0, 3, 1, 2)

    return read


def nearest(seen, candidates):
    """For each image, its closest candidate's number, and the differences from that."""
    closest = torch.cdist(seen.flatten(1).double(), candidates.flatten(1).double(), p=1).argmin(1)
    return closest, (seen.int() - candidates[closest].int()).abs().flatten(1)


@pytest.mark.parametrize("channels", [1, 3])
def test_trivial_augment_is_one_of_torchvisions_results_and_as_often(
    channels, retouched, transforms, monkeypatch
):
    image, seen = retouched(1400, channels, trivial_augment=True)
    names, results, shares = [], [], []
    # A blend is truncated, so a strength that was rounded to float32 moves some pixels by one level.
    monkeypatch.setattr(torch, "linspace", functools.partial(torch.linspace, dtype=torch.float64))
    for name, (strengths, signed) in transforms.TrivialAugmentWide()._augmentation_space(31).items():
        choices = [
            sign * strength for strength in strengths.view(-1).tolist() for sign in (1, -1)[: 1 + signed]
        ]
        names += [name] * len(choices)
        shares += [1 / len(choices)] * len(choices)
        results += [
            transforms.autoaugment._apply_op(image, name, choice, transforms.InterpolationMode.NEAREST, None)
            for choice in choices
        ]
    results = torch.stack(results)
    closest, differences = nearest(seen, results)
    for number, difference in zip(closest.tolist(), differences, strict=True):
        # A point halfway between two pixels may take either.
        ties = 0.05 if names[number].startswith(("Shear", "Rotate")) else 0
        assert (difference > 0).double().mean() <= ties, names[number]
    expected = collections.Counter()
    for number, share in zip(nearest(results, results)[0].tolist(), shares, strict=True):
        expected[names[number]] += 100 * share
    counts = collections.Counter(names[number] for number in closest.tolist())
    assert all(abs(counts[name] - mean) < 4 * mean**0.5 + 1 for name, mean in expected.items())


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_each_part_of_colour_jitter(name, retouched, transforms):
    image, seen = retouched(
        100, color_jitter=[0.4 * (name == part) for part in ("brightness", "contrast", "saturation", "hue")]
    )
    factors = torch.linspace(-0.5, 0.5, 1001) + (name != "hue")
    adjust = getattr(transforms.functional, f"adjust_{name}")
    closest, differences = nearest(seen, torch.stack([adjust(image, factor) for factor in factors.tolist()]))
    assert differences.max() <= 1
    assert 99 <= closest.min() < 150 < 850 < closest.max() <= 901


def test_colour_jitter_takes_its_parts_in_any_order(retouched, transforms):
    image, seen = retouched(24, color_jitter=[0.9, 0.9, 0])
    adjust = transforms.functional.adjust_brightness, transforms.functional.adjust_contrast
    factors = list(itertools.product(torch.linspace(0.1, 1.9, 46).tolist(), repeat=2))
    results = [second(first(image, a), b) for first, second in (adjust, adjust[::-1]) for a, b in factors]
    closest, differences = nearest(seen, torch.stack(results))
    assert differences.max() <= 8
    assert set((closest // len(factors)).tolist()) == {0, 1}


def test_one_value_stands_for_all_but_the_hue(retouched):
    assert torch.equal(retouched(4, color_jitter=0.3)[1], retouched(4, color_jitter=[0.3, 0.3, 0.3, 0])[1])


def test_random_erasing_fills_torchvisions_rectangles_with_the_mean(retouched, transforms):
    from scipy import stats

    image, seen = retouched(2000, random_erasing=0.5, mean=[0, 0.8, 1])
    changed = (seen != image).any(1)
    assert seen.permute(0, 2, 3, 1)[changed].unique(dim=0).tolist() == [[0, 204, 255]]
    rows, columns = changed.any(2).sum(1), changed.any(1).sum(1)
    assert torch.equal(rows * columns, changed.sum((1, 2)))
    assert (rows > 0).double().mean() == pytest.approx(0.5, abs=0.04)
    theirs = np.array(
        [transforms.RandomErasing.get_params(image, (0.02, 0.33), (0.3, 3.3), [0])[:4] for _ in range(1000)]
    )
    tops = changed.any(2).int().argmax(1)
    for ours, expected in (
        (tops, theirs[:, 0]),
        (rows, theirs[:, 2]),
        (rows * columns, theirs[:, 2] * theirs[:, 3]),
    ):
        assert stats.ks_2samp(ours[rows > 0], expected).pvalue > 0.01


def test_the_rank_count_changes_nothing_and_evaluation_is_plain(new_run):
    flags = dict(trivial_augment=True, color_jitter=0.3, random_erasing=0.5)
    one, three = new_run(**flags).train(), new_run(**flags, num_workers=2).train(3)
    assert three.column("loss") == pytest.approx(one.column("loss"), abs=1e-8)
    still, plain = new_run(**flags, lr=0).train(), new_run(lr=0).train()
    assert still.column("loss") != plain.column("loss")
    assert still.column("loss", "eval") == plain.column("loss", "eval")


def test_refusals(new_run, masks_model, tmp_path):
    new_run(color_jitter=[0.1, 0.1]).attempt().expect(2, "brightness, contrast, saturation")
    new_run(random_erasing=0.1, device_data=True).attempt().expect(
        2, "can't be combined with --random_erasing"
    )
    pixels = np.zeros((4, 8, 8), np.uint8)
    put_arrays(tmp_path / "masks", x=pixels, y=pixels)
    masks = new_run(datadir=tmp_path / "masks", image_size=None, model=masks_model, task="custom")
    masks.attempt(trivial_augment=True).expect(2, "not a target that covers it")
    put_arrays(tmp_path / "real", x=pixels.astype("float32"), y=np.arange(4) % 2)
    new_run(datadir=tmp_path / "real", image_size=None, color_jitter=0.1).attempt().expect(
        2, "has no effect on this data"
    )
