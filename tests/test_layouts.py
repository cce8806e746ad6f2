"""The same samples in every layout give the same run."""

import json
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import lockstep
from harness import assert_close, to_pixels
from on_disk import put, put_shard

NAMES = ["ant", "bée, large", "cat"]


@pytest.fixture
def samples(tmp_path):
    """Class folders, and their (path, pixels, label) by split."""
    random, splits = np.random.default_rng(0), {}
    for split, count in (("train", 7), ("val", 2)):
        for label, name in enumerate(NAMES):
            (tmp_path / "set" / split / name).mkdir(parents=True)
            for number in range(count):
                pixels, path = (
                    random.integers(256, size=(6, 6, 3), dtype=np.uint8),
                    f"{split}/{name}/{number}.png",
                )
                Image.fromarray(pixels).save(tmp_path / "set" / path)
                splits.setdefault(split, []).append((path, pixels, label))
    return splits


@pytest.fixture
def run_on(new_run, tmp_path):
    return lambda path, **flags: new_run(
        datadir=tmp_path / path, channels=3, train_steps=4, cache_dir=tmp_path / "cache", **flags
    )


@pytest.fixture
def same_as_folders(run_on, samples):
    expected = run_on("set").train()

    def check(path, ranks=1, **flags):
        run = run_on(path, **flags).train(ranks)
        assert_close(run.weights(), expected.weights())
        assert run.column("loss", "eval") == pytest.approx(expected.column("loss", "eval"), abs=1e-8)
        return run

    return check


def test_tar_shards(same_as_folders, samples, run_on, tmp_path):
    (tmp_path / "wds").mkdir()
    for split, rows in samples.items():
        members = []
        for number, (path, _, label) in enumerate(rows):
            key = f"./{'long' * 30}/{number}"
            members += [
                (f"{key}.cls", b"%d\n" % label),
                (f"{key}.json", b"{}"),
                (f"{key}.png", (tmp_path / "set" / path).read_bytes()),
            ]
        for shard, at in enumerate(range(0, len(members), 24)):
            put_shard(tmp_path / f"wds/pets-{split}-{shard:04}.tar", members[at : at + 24])
    same_as_folders("wds", ranks=2)
    indexes = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").iterdir()}
    same_as_folders("wds")
    assert len(indexes) == 4
    assert indexes == {path: path.stat().st_mtime_ns for path in indexes}

    shard = tmp_path / "wds/pets-train-0000.tar"
    shard.write_bytes(shard.read_bytes()[:5000])
    run_on("wds").attempt().expect(2, shard.name)
    put_shard(shard, [("a.cls", b"0"), ("a.jpg", b"junk")])
    run_on("wds").attempt().expect(2, "a.jpg in", shard.name)
    put_shard(shard, [("a.cls", b"0"), ("b.cls", b"0"), ("a.jpg", b"")])
    run_on("wds").attempt().expect(2, "sample a has no image")


@pytest.mark.parametrize(
    ("name", "compression", "field", "label"),
    [
        ("{split}.tar.gz", "gz", "cls", "{number}"),
        ("{split}/shard-000000.tgz", "gz", "json", '{{"label": {number}, "width": 6}}'),
        ("{split}-0.tar.xz", "xz", "json", '{{"class": "{name}"}}'),
        ("{split}.tar.bz2", "bz2", "cls", "{name}\r\n"),
    ],
)
def test_compressed_shards_and_their_other_labels(
    name, compression, field, label, same_as_folders, samples, tmp_path
):
    for split, rows in samples.items():
        members = []
        for key, (path, _, number) in enumerate(rows):
            members.append((f"{key}.{field}", label.format(number=number, name=NAMES[number]).encode()))
            members.append((f"{key}.png", (tmp_path / "set" / path).read_bytes()))
        put_shard(tmp_path / "wds" / name.format(split=split), members, compression)
    same_as_folders("wds", ranks=2)


@pytest.mark.parametrize(
    "as_stored",
    [
        lambda labels: labels.astype("u8"),
        lambda labels: labels.astype(">i4"),
        lambda labels: np.array(NAMES)[labels],
        lambda labels: np.eye(3, dtype=">f4")[labels],
    ],
    ids=["uint64", "big-endian", "strings", "one-hot"],
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_files_and_the_usual_labels(save, as_stored, same_as_folders, samples, tmp_path):
    arrays = {
        split: dict(x=np.stack([row[1] for row in rows]), y=as_stored(np.array([row[2] for row in rows])))
        for split, rows in samples.items()
    }
    if save is np.savez:  # as Keras has them
        save(
            tmp_path / "pets.npz",
            **{f"{name}_{split}": arrays[split][name] for split in arrays for name in "xy"},
        )
        same_as_folders("pets.npz")
    else:
        (tmp_path / "arrays").mkdir()
        for split in arrays:
            save(tmp_path / f"arrays/{split}.npz", **arrays[split])
        same_as_folders("arrays")


@pytest.mark.parametrize("last", [False, True])
def test_real_images_reach_a_convolution_in_either_layout(last, run_on, samples, tmp_path):
    (tmp_path / "arrays").mkdir()
    for split, rows in samples.items():
        images = np.stack([row[1] for row in rows]) / 255 * 2 - 1
        np.save(tmp_path / f"arrays/x_{split}.npy", images if last else images.transpose(0, 3, 1, 2))
        np.save(tmp_path / f"arrays/y_{split}.npy", [row[2] for row in rows])
    lockstep.export(
        nn.Sequential(nn.Conv2d(3, 3, 6), nn.Flatten()), torch.zeros(2, 3, 6, 6), tmp_path / "m.pt2"
    )
    assert_close(*(run_on(path, model=tmp_path / "m.pt2").train().weights() for path in ("arrays", "set")))


@pytest.mark.parametrize("kind", ["npy", "fortran", "safetensors"])
def test_arrays(kind, same_as_folders, samples, tmp_path):
    (tmp_path / "arrays").mkdir()
    for split, rows in samples.items():
        images, labels = np.stack([row[1] for row in rows]), np.array([row[2] for row in rows])
        if kind == "safetensors":
            tensors = {
                "images": torch.from_numpy(images).permute(0, 3, 1, 2).contiguous(),
                "labels": torch.from_numpy(labels).half(),
            }
            save_file(tensors, tmp_path / f"arrays/{split}.safetensors")
        else:
            np.save(
                tmp_path / f"arrays/X_{split}.npy", np.asfortranarray(images) if kind == "fortran" else images
            )
            np.save(tmp_path / f"arrays/y_{split}.npy", labels.astype(np.int16)[:, None])
    same_as_folders("arrays")


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (np.array([0, 1]), ["has 2 rows"]),
        (np.array([0, 0.5, 1]), ["sample 1 has label 0.5"]),
        (np.array([0, -1, 1]), ["label -1"]),
        (np.zeros(3, complex), ["not supported"]),
        (np.array([{}, {}, {}]), ["never unpickled"]),
        (np.eye(3) / 2, ["one class number per sample"]),
    ],
)
def test_bad_arrays(labels, words, run_on, tmp_path):
    (tmp_path / "arrays/train").mkdir(parents=True)
    np.save(tmp_path / "arrays/train/x.npy", np.zeros((3, 4)))
    np.save(tmp_path / "arrays/train/y.npy", labels)
    run_on("arrays", mode="train").attempt().expect(2, *words)


@pytest.mark.parametrize(
    ("top", "row", "encoding"),
    [
        ("", '"{path}","{name}"\n', "utf-8"),
        ("My pets;;\r\n\r\nID;Label;File\r\n", "7;{name};{windows}\r\n;;\r\n", "cp1252"),
        ("sep=,\nimage,class\n", '"{path}",{label}.0\n', "utf-8-sig"),
        ("path\tkind\r\n", "{path}\t {name} \r\n", "utf-16"),
    ],
)
def test_lists_as_spreadsheets_save_them(top, row, encoding, same_as_folders, samples, tmp_path):
    for split, rows in samples.items():
        lines = [
            row.format(path=path, windows=path.replace("/", "\\"), name=NAMES[label], label=label)
            for path, _, label in rows
        ]
        (tmp_path / f"set/{split}.csv").write_bytes((top + "".join(lines)).encode(encoding))
    run = same_as_folders("set", encoding=encoding if encoding == "cp1252" else None)
    if "{name}" in row:
        assert json.loads((run.folder / "export/latest/classes.json").read_text()) == NAMES


@pytest.mark.parametrize(("in_list", "on_disk"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_list_may_write_the_accents_of_paths_another_way(
    in_list, on_disk, same_as_folders, samples, tmp_path
):
    for split, rows in samples.items():
        folder = tmp_path / "set" / split
        (folder / NAMES[1]).rename(folder / unicodedata.normalize(on_disk, NAMES[1]))
        lines = "".join(f'"{path}",{label}\n' for path, _, label in rows)
        put(tmp_path / f"set/{split}.csv", unicodedata.normalize(in_list, "path,label\n" + lines))
    same_as_folders("set")


@pytest.mark.parametrize(
    ("name", "top", "row"),
    [
        ("{}.txt", "", "{key}.png {label}\n"),
        ("{}.csv", "id|label\n", "{key}|{label}\n"),
        ("{}_labels.tsv", "image_id\twidth\tlabel\n", "{key}\t6\t{label}\n"),
    ],
)
def test_lists_of_bare_names_or_ids(name, top, row, same_as_folders, samples, tmp_path):
    for split, rows in samples.items():
        for key, (path, _, _) in enumerate(rows):
            put(tmp_path / f"bare/{split}_images/{key}.png", (tmp_path / "set" / path).read_bytes())
        lines = [row.format(key=key, label=label) for key, (_, _, label) in enumerate(rows)]
        put(tmp_path / "bare" / name.format(split), top + "".join(lines))
    put(tmp_path / "bare/test.csv", "id\n0\n1\n")
    put(tmp_path / "bare/sample_submission.csv", "id,label\n0,0\n1,0\n")
    same_as_folders("bare")


def test_what_else_lies_beside_class_folders(same_as_folders, samples, tmp_path):
    folder = tmp_path / "set"
    put(
        folder / "train_metadata.csv",
        "file,camera,width\n" + "".join(f'"{row[0]}",a,6\n' for row in samples["train"]),
    )
    (folder / "val/wasp").mkdir()
    same_as_folders("set")

    (folder / "val").rename(folder / "photos")
    put(
        folder / "val.csv",
        "".join(f'"photos{path[3:]}","{NAMES[label]}"\n' for path, _, label in samples["val"]),
    )
    same_as_folders("set", train_files="train")


def test_one_list_with_a_split_column_and_bad_lists(same_as_folders, samples, run_on, tmp_path):
    table = tmp_path / "set/all.csv"
    text = "split,path,label\n" + "".join(
        f'{split},"{path}",{label}\n' for split, rows in samples.items() for path, _, label in rows
    )
    table.write_text(text)
    same_as_folders("set/all.csv")
    for last, words in [
        ("train,x.png,", ["all.csv:29", "no label"]),
        ("val,x.png,9", ["'9' is a class"]),
        ('train,"x.png,1', ["never closed"]),
        ("train,x.png,1,5", ["more cells"]),
        ("train,x.png,0.5", ["--task regression"]),
        ("train,gone.png,1", ["gone.png"]),
    ]:
        table.write_text(text + last)
        run_on("set/all.csv").attempt().expect(2, *words)


def test_one_folder_is_split_by_its_own_seed(run_on, samples):
    run_on("set/train").attempt().expect(2, "--validation_fraction")

    def sides(**flags):
        read = run_on("set/train", validation_fraction=1 / 3, **flags).record(train_steps=1)
        return [
            {tuple(row) for row in to_pixels(read(name, 0, 108)).tolist()}
            for name in ("train-inputs", "eval-inputs")
        ]

    training, held = sides()
    assert (len(training), len(held), len(training | held)) == (14, 7, 21)
    assert sides(seed=5)[1] == held
    assert sides(split_seed=5)[1] != held
