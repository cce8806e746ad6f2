"""Point clouds, clips, the GAN's images and several tasks: from the files to the batch, and the metrics."""

import collections
import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bench import shapes
from harness import assert_close, execute
from task_cases import Case

CLOUD = np.random.default_rng(0).integers(-50, 50, size=(20, 3)) / 8


def ply(form, body):
    properties = "".join(f"property {kind}\n" for kind in ("uchar red", "float x", "float y", "double z"))
    return (
        f"ply\nformat {form} 1.0\ncomment a b c\nelement vertex 20\n{properties}end_header\n".encode() + body
    )


def packed(order):
    return np.array([(7, *point) for point in CLOUD], f"u1,{order}f4,{order}f4,{order}f8").tobytes()


def rows(prefix="", separator=" "):
    return "".join(prefix + separator.join(map(str, point)) + "\n" for point in CLOUD)


def first_batch(case, **changes):
    return case.run(shuffle=False, mode="train", train_steps=1, **changes).batches()[0]


def with_one_cloud(case, content):
    shutil.rmtree(case.data)
    (case.data / "thing").mkdir(parents=True)
    (case.data / "thing/a.ply").write_bytes(content)
    (case.data / "trainval.txt").write_text("thing/a.ply\n" * 7)
    case.options = case.options | dict(num_classes=2)
    return case


def test_every_cloud_format_gives_the_same_points(tmp_path):
    case = Case("pointnet_cls", tmp_path)
    files = [
        rows().encode(),
        b"\xef\xbb\xbfx,y,z\r\n" + rows(separator=",").replace("\n", "\r\n").encode(),
        b"OFF20 0 0\n" + rows().encode(),
        ply("ascii", rows("7 ").encode()),
        ply("binary_little_endian", packed("<")),
        ply("binary_big_endian", packed(">")),
    ]
    first, *others = (first_batch(with_one_cloud(case, content), augment=False)[0] for content in files)
    assert all(torch.equal(first, other) for other in others)
    assert first.mean(1).abs().max() < 1e-6
    assert first.norm(dim=2).amax(1).tolist() == pytest.approx([1] * 7)

    turned = first_batch(case)[0]
    assert (turned - first)[:, :, 1].std() == pytest.approx(0.02, rel=0.3)
    assert (turned.norm(dim=2) - first.norm(dim=2)).abs().max() < 0.1 < (turned - first).abs().max()


def test_a_mesh_is_sampled_by_area(tmp_path):
    mesh = b"OFF\n6 2 0\n0 0 0\n1 0 0\n0 1 0\n0 0 9\n3 0 9\n0 1 9\n3 0 1 2\n3 3 4 5\n"
    points = first_batch(with_one_cloud(Case("pointnet_cls", tmp_path), mesh), augment=False, num_points=200)[
        0
    ]
    assert (points[:, :, 2] > 0).double().mean() == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"1 2 3\n\n1 2\n", ["a.ply:3", "x, y and z"]),
        (b"# a comment\n1,2,3\n#DIV/0!,2,3\n", ["a.ply:3", "'#DIV/0!'"]),
        (b"1 2 nan\n", ["a.ply:1", "no coordinate"]),
        (b"0,5 1,5 2,5\n", ["a.ply:1", "decimal commas"]),
        (b"OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 7\n", ["a.ply:6", "a vertex below 3"]),
        (ply("ascii", b"1 2 3 4\n1 2 3\n"), ["a.ply:11", "4 numbers"]),
        (ply("binary_little_endian", packed("<")[:-1]), ["a.ply", "truncated"]),
    ],
)
def test_a_malformed_cloud_is_named(content, words, tmp_path):
    with_one_cloud(Case("pointnet_cls", tmp_path), content).run(mode="train").attempt().expect(2, *words)


def test_mean_iou_is_over_each_shape_s_own_parts(tmp_path):
    case = Case("pointnet_seg", tmp_path)
    lists = case.data / "train_test_split"
    shutil.copy(lists / "shuffled_train_file_list.json", lists / "shuffled_test_file_list.json")
    run = case.run(shuffle=False, augment=False, train_steps=3, lr=1e-3)
    points, labels, ranges = (torch.cat(field) for field in zip(*run.batches(), strict=True))
    assert ranges.unique(dim=0).tolist() == [[0, 3], [3, 5]]
    heights = [points[0, labels[0] == part, 1] for part in labels[0].unique()]
    assert all(lower.max() <= upper.min() for lower, upper in zip(heights, heights[1:], strict=False))  # noqa: RUF007

    model = case.twin(run).eval()
    model.load_state_dict(run.weights())
    overlaps = []
    for logits, actual, (first, end) in zip(model(points)[0], labels, ranges.tolist(), strict=True):
        pairs = [
            (logits[:, first:end].argmax(1) + first == part, actual == part) for part in range(first, end)
        ]
        overlaps.append(
            np.mean([(a & b).sum().item() / (a | b).sum().item() if (a | b).any() else 1 for a, b in pairs])
        )
    assert run.lines("eval")[-1]["mean_iou"] == pytest.approx(100 * np.mean(overlaps))

    assert case.run(class_choice="table").train().weights()["fc4.bias"].shape == (2,)
    case.run(class_choice="Chair").attempt().expect(2, "--class_choice", "Lamp")


def test_frames_and_arrays_give_the_same_clips(tmp_path):
    case = Case("video", tmp_path)
    shapes.write_clips(tmp_path / "frames/train", 8, frames=12, side=16)
    shapes.write_clips(tmp_path / "arrays/train", 8, frames=12, side=16, as_arrays=True)
    clips = np.stack([np.load(path) for path in sorted(tmp_path.glob("arrays/train/*/*.npy"))])
    (tmp_path / "stacked").mkdir()
    np.save(tmp_path / "stacked/x_train.npy", clips)
    np.save(tmp_path / "stacked/y_train.npy", np.arange(8) // 2)
    for layout in ("frames", "arrays", "stacked"):
        seen, labels = first_batch(case, datadir=tmp_path / layout, flip=False)
        assert np.array_equal(seen, clips[:7])
        assert labels.tolist() == [0, 0, 1, 1, 2, 2, 3]
        seen, _ = first_batch(case, datadir=tmp_path / layout, num_frames=4)
        some = clips[:7, [1, 4, 7, 10]]
        mirrored = [np.array_equal(clip, own[:, :, ::-1]) for clip, own in zip(seen, some, strict=True)]
        assert [not np.array_equal(clip, own) for clip, own in zip(seen, some, strict=True)] == mirrored
        assert any(mirrored)


def test_clips_of_other_lengths_are_refused_unless_resampled(tmp_path):
    case = Case("video", tmp_path)
    shutil.rmtree(case.data / "val")
    shapes.write_clips(case.data / "val", 4, frames=6, side=16)
    case.run().attempt().expect(2, "training clips have 4 frames", "evaluation clips have 6")
    (case.data / "train/up/clip0003/frame2.png").unlink()
    case.run().attempt().expect(2, "clip0003 has 3 frames", "--num_frames")
    assert case.run(num_frames=3).train().column("count", "eval")[-1] == 4


def test_the_gan_draws_a_grid_from_fixed_noise(tmp_path):
    case = Case("dcgan", tmp_path)
    run = case.run().train()
    grids = [Image.open(path) for path in sorted((run.folder / "samples").iterdir())]
    assert [grid.size for grid in grids] == [(128, 128)] * 2
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Images("Samples")
    assert [event.step for event in events] == [3, 5]
    assert np.array_equal(Image.open(io.BytesIO(events[-1].encoded_image_string)), grids[-1])
    line = run.lines("train")[-1]
    assert line["loss"] == pytest.approx(line["discriminator_loss"] + line["generator_loss"])

    other = case.run(sync_batchnorm=True).train(2, train_steps=2).train(2)
    assert np.array_equal(Image.open(other.folder / "samples/step-00000005.png"), grids[-1])


def test_patterns_name_one_of_the_gan_s_models(tmp_path):
    case = Case("dcgan", tmp_path)
    state = case.run(freeze="discriminator.main.0").train().optimizer_state()
    assert "generator.main.0.weight.step" in state
    assert "discriminator.main.0.weight.step" not in state
    case.run(freeze="main.0").attempt().expect(2, "must begin with generator")


def test_multitask_finds_its_default_folder(tmp_path):
    case = Case("multitask", tmp_path)
    (tmp_path / "here/data").mkdir(parents=True)
    case.data.rename(tmp_path / "here/data/multitask")
    execute(case.run(datadir=None).command(), cwd=tmp_path / "here").expect(0, "halves")


def test_the_gan_takes_a_folder_of_images_without_labels(tmp_path):
    case = Case("dcgan", tmp_path)
    images = np.random.default_rng(0).integers(256, size=(7, 16, 16), dtype=np.uint8)
    (tmp_path / "faces").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"faces/{number}.png")
    noise, seen, _ = first_batch(case, datadir=tmp_path / "faces", latent_size=500)
    assert np.array_equal(seen[..., 0], images)
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.05)


@pytest.mark.parametrize(
    ("sampler", "weights", "share"),
    [("uniform", None, 0.5), ("proportional", [1, 9], 0.9), ("annealed", [1, 9], 9**0.2 / (1 + 9**0.2))],
)
def test_steps_draw_their_task_by_its_weight(sampler, weights, share, tmp_path):
    run = Case("multitask", tmp_path).run(task_sampler=sampler, task_weights=weights, mode="train")
    batches = run.batches(train_steps=900, checkpoint_interval=900, lr=0)
    assert all(len(tasks.unique()) == 1 for _, _, tasks in batches)
    assert collections.Counter(tasks[0].item() for _, _, tasks in batches)[1] / 900 == pytest.approx(
        share, abs=0.05
    )


def test_each_task_has_its_own_metrics(tmp_path):
    case = Case("multitask_joint", tmp_path)
    run = case.run().train(2)
    model = case.twin(run)
    model.load_state_dict(run.weights())
    images, labels = (torch.from_numpy(np.load(case.data / f"halves/{name}_test.npy")) for name in "xy")
    logits, result = model.logits(images.unsqueeze(3), 1), run.lines("eval")[-1]
    assert (result["digits/count"], result["halves/count"]) == (9, 6)
    assert result["halves/loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())
    assert result["halves/accuracy"] == pytest.approx(100 * (logits.argmax(1) == labels).sum().item() / 6)
    assert result["accuracy"] == pytest.approx((result["digits/accuracy"] + result["halves/accuracy"]) / 2)

    named = case.run(datadir=None, tasks=[f"digits={case.data}/digits", f"halves={case.data}/halves"])
    assert_close(named.train(2).weights(), run.weights(), 0)
