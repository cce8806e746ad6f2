"""Data that could mean two things is refused with the flag that settles it, and read rightly with it."""

import json
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from harness import Run, assert_close
from on_disk import CLASSES, noise_png, put, put_arrays, put_images, put_list, put_shard, shard_members
from task_cases import Case

CLASS_NUMBERS = [number % 3 for number in range(12)]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "set"


@pytest.fixture
def reader(new_run, folder, tmp_path):
    flags = dict(
        datadir=folder, mode="train", shuffle=False, train_steps=1, global_batch_size=200, hidden_sizes=2
    )
    return lambda **changes: new_run(**flags | {"cache_dir": tmp_path / "cache"} | changes)


def targets_of(run):
    return run.named_batches()[0]["target"].tolist()


def classes_of(run):
    return json.loads((run.folder / "export/latest/classes.json").read_text())


def labelled(folder, labels):
    put_images(folder, "{number}.png", len(labels))
    put(
        folder / "train.csv", "path,label\n" + "".join(f"{i}.png,{label}\n" for i, label in enumerate(labels))
    )


@pytest.mark.parametrize(
    "parts",
    [
        ["train"],
        ["train", "test"],
        ["train_images", "test_images"],
        ["images", "masks"],
        ["image", "gt"],
        ["cat", "dog", "unlabeled"],
        ["cat", "dog", "copy/cat"],
    ],
)
def test_the_folders_of_a_download_are_not_classes(parts, reader, folder):
    for part in parts:
        put_images(folder / part, "{number}.png")
    reader().attempt().expect(2, "would be taken for a class", "--label_kind names")


def test_a_class_may_be_called_train(reader, folder):
    for name in ("bus", "car", "train"):
        put_images(folder / name, "{number}.png", 2)
    assert classes_of(reader().train()) == ["bus", "car", "train"]


def test_an_archive_that_was_unpacked_twice_over(reader, folder):
    put_images(folder, "train/train/{name}/{number}.png")
    assert classes_of(reader().train()) == CLASSES


def test_one_class_needs_num_classes(reader, folder):
    put_images(folder, "train/cat/{number}.png")
    reader().attempt().expect(2, "one class 'cat'", "--num_classes")
    assert targets_of(reader(num_classes=2)) == [0] * 12


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_images_that_would_be_read_as_black(suffix, reader, folder):
    def put_all(scale):
        for number in range(12):
            (place := folder / "train" / CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((6, 6), (60 + number) * scale, "u2")).save(place / f"{number}.{suffix}")

    put_all(1)
    reader().attempt().expect(2, "16 bits but use 12 or fewer")
    put_all(257)
    assert sorted(reader().batches()[0][0].flatten(1)[:, 0].tolist()) == list(range(60, 72))


@pytest.mark.parametrize("text", ["", "path\n" + "photos/0.png\n" * 3])
def test_a_list_without_labels_is_blamed_and_not_the_folder_beside_it(text, reader, folder):
    put_images(folder, "photos/{number}.png")
    put(folder / "train.csv", text)
    assert "one class" not in reader().attempt().expect(2, "train.csv").err


def more_folders(folder):
    put_images(folder, "train/{name}/{number}.png")
    put_images(folder, "extra/{name}/{number}.png", 6, 12)
    return "train", "extra"


def more_lists(folder):
    put_images(folder, "{number}.png", 18)
    put_list(folder / "train.csv", "path,label", "{number}.png,{label}")
    put_list(folder / "extra.csv", "path,label", "{number}.png,{label}", 6, 12)
    return "train.csv", "extra.csv"


def more_shards(folder):
    put_shard(folder / "train-0.tar", shard_members())
    put_shard(folder / "train2.tar", shard_members(6, 12))
    return "train-0.tar", "train2.tar"


@pytest.mark.parametrize("write", [more_folders, more_lists, more_shards])
def test_data_is_not_left_out_in_silence(write, reader, folder):
    usual, other = write(folder)
    reader().attempt().expect(2, other, "would be left out", "--train_files")
    assert len(targets_of(reader(train_files=usual))) == 12
    assert len(targets_of(reader(train_files=[usual, other]))) == 18
    reader(train_files="nothing*").attempt().expect(2, "'nothing*' matches nothing")


def test_arrays_and_text_are_not_left_out_in_silence(reader, folder, tmp_path):
    put_arrays(folder, x=np.zeros((12, 4)), y=CLASS_NUMBERS)
    np.save(folder / "x_more.npy", np.ones((5, 4)))
    reader(image_size=None).attempt().expect(2, "x_more.npy", "--train_files")
    assert targets_of(reader(image_size=None, train_files="*_train.npy")) == CLASS_NUMBERS

    (tmp_path / "text").mkdir()
    case = Case("transformer", tmp_path / "text")
    (case.data / "wiki.train.tokens").rename(case.data / "corpus.tokens")
    (case.data / "wiki.test.tokens").write_text("the cat sat on the mat the cat\n")
    case.run().attempt().expect(2, "corpus.tokens", "--train_files")
    case.run(train_files="corpus.tokens").attempt().expect(0, "from " + str(case.data / "corpus.tokens"))


def test_what_is_named_for_another_split_or_for_none(reader, folder):
    for name in ("train0", "val0"):
        put_shard(folder / f"shards/{name}.tar", shard_members())
    reader(datadir=folder / "shards").attempt().expect(2, "val0.tar would be trained on", "--train_files")
    np.savez(folder / "all.npz", x_train=np.zeros((12, 4)), y_train=CLASS_NUMBERS, x_train2=np.ones((5, 4)))
    reader(datadir=folder / "all.npz", image_size=None).attempt().expect(2, "'x_train2' looks like data")


def test_a_file_that_is_named_is_read_or_refused(reader, folder):
    labelled(folder, CLASS_NUMBERS)
    put(folder / "more.lst", "0.png,1\n")
    reader(train_files=["train.csv", "more.lst"]).attempt().expect(2, "--train_files names", "more.lst")
    reader(eval_files="train.csv", validation_fraction=0.5).attempt().expect(2, "can't be combined")


def test_a_text_file_does_not_replace_class_folders(reader, folder):
    put_images(folder, "train/{name}/{number}.png")
    put_list(folder / "train_mistakes.txt", "", "train/{name}/{number}.png {label}", 3)
    assert len(targets_of(reader())) == 12
    assert len(targets_of(reader(train_files="*.txt"))) == 3


def test_bare_names_mean_the_images_of_their_own_split(reader, folder):
    for split in ("train", "test"):
        put_images(folder / split, "{number}.png")
        put_list(folder / f"{split}.csv", "id,label", "{number}.png,{label}")
    reader(mode="train_and_eval").attempt().expect(0, "such as train/0.png", "such as test/0.png")
    (folder / "train/3.png").unlink()
    reader().attempt().expect(2, "3.png")


def test_rows_that_are_not_a_class_for_each_image(reader, folder):
    labelled(folder, ["16 0", "1", "5"])
    reader().attempt().expect(2, "16 0, which may be several classes")
    put_list(folder / "train.csv", "file,class,xmin", "0.png,{name},{number}")
    reader().attempt().expect(2, "11 rows give the image of the row before another label")
    labelled(folder, CLASS_NUMBERS)
    put_list(folder / "test.csv", "path,label", "{number}.png,0")
    reader(mode="train_and_eval").attempt().expect(2, "may be a placeholder", "--eval_files")
    assert reader(mode="train_and_eval", eval_files="test.csv").train().column("count", "eval") == [12]


@pytest.mark.parametrize("name", ["val.txt", "labels.csv"])
def test_a_list_in_an_unknown_encoding_is_not_passed_over(name, reader, folder):
    put_images(folder, "{number}.png")
    put_list(folder / "train.csv", "path,label", "{number}.png,{name}")
    put(folder / "notes.txt", "Déjà vu".encode("cp1252"))
    reader().train()
    put(folder / name, "0.png,ant\n1.png,bée\n".encode("cp1252"))
    reader(mode="train_and_eval").attempt().expect(2, f"{name}:2", "--encoding")
    reader(encoding="cp1252x").attempt().expect(2, "--encoding", "knows no encoding 'cp1252x'")


def test_only_a_run_that_began_under_version_0_1_keeps_its_guess(reader, folder):
    put_images(folder, "train/{name}/{number}.png")
    run = reader().train()
    put_images(folder, "extra/{name}/{number}.png", 6, 12)
    run.attempt(train_steps=2).expect(2, "would be left out")
    run.edit_manifest(lambda manifest: manifest.update(first_version="", lockstep_version="0.1.0"))
    for steps in (2, 3):
        run.attempt(train_steps=steps).expect(0, "would be left out", "goes on as it began")


@pytest.mark.parametrize("mark", ["-1", "NA", "?", "unknown"])
def test_a_missing_label_is_no_class(mark, reader, folder):
    labelled(folder, [*range(12), mark, *range(12)])
    reader().attempt().expect(2, f"sample 12 has label {mark}", f"--skip_labels={mark}")
    assert targets_of(reader(skip_labels=mark)) == [*range(12)] * 2
    assert classes_of(reader(label_kind="names").train()).index("2") < 4


def test_a_blank_label_is_left_out_on_request(reader, folder):
    labelled(folder, ["a", "", "b"])
    reader().attempt().expect(2, "train.csv:3", "--skip_labels NA")
    assert targets_of(reader(skip_labels="NA")) == [0, 1]


def test_whole_numbers_may_be_ids_or_values(reader, folder):
    labelled(folder, [203092, 7, 1500] * 4)
    reader().attempt().expect(2, "up to 203092", "--label_kind names", "--task regression")
    assert targets_of(reader(label_kind="names")) == [2, 0, 1] * 4
    assert targets_of(reader(task="regression", lr=1e-9, loss_upper_bound=1e30)) == [203092, 7, 1500] * 4


def test_folders_that_are_named_by_values(reader, folder):
    for age in (9, 10, 35):
        put_images(folder / str(age), "{number}.png", 1)
    reader(task="regression").attempt().expect(2, "--label_kind numbers")
    assert targets_of(reader(task="regression", label_kind="numbers")) == [10, 35, 9]


def test_labels_that_are_spelt_in_two_ways(reader, folder):
    labelled(folder, ["bée", unicodedata.normalize("NFD", "bée"), "ant"])
    assert targets_of(reader()) == [1, 1, 0]
    labelled(folder, ["Cat", "cat", "ant"])
    reader().attempt().expect(2, "'Cat' and 'cat'", "--label_kind names")
    labelled(folder, ["\uff43\uff41\uff54", "cat", "ant"])
    reader().attempt().expect(2, "differ only in case, width")


def test_class_folders_in_two_unicode_forms_are_one_class(reader, folder):
    for split, form in (("train", "NFC"), ("val", "NFD")):
        for name in ("ant", unicodedata.normalize(form, "bée")):
            put(folder / split / name / "0.png", noise_png(0))
    assert reader(mode="train_and_eval").train().column("count", "eval") == [2]


@pytest.mark.parametrize(
    ("header", "row", "flags"),
    [
        ("path,x,y,species", "{number}.png,{number},1,{name}", dict(label_column="species")),
        ("path,class,target", "{number}.png,{label},1", dict(label_column="Class")),
        ("", "{number}.png,{value},{label}", dict(label_column=3)),
        ("image,mask,label", "{number}.png,0.png,{label}", dict(path_column="image")),
    ],
)
def test_columns_that_the_list_does_not_prove(header, row, flags, reader, folder):
    put_images(folder, "{number}.png")
    put_list(folder / "train.csv", header, row)
    reader().attempt().expect(2, "--" + next(iter(flags)))
    assert targets_of(reader(**flags)) == CLASS_NUMBERS


def test_a_misspelt_column_gets_the_nearest(reader, folder):
    labelled(folder, CLASS_NUMBERS)
    reader(label_column="lable").attempt().expect(2, "did you mean 'label'")


def test_a_name_that_two_folders_hold(reader, folder):
    for part in ("large", "small"):
        put_images(folder / part, "{number}.png")
    put_list(folder / "train.csv", "id,label", "{number}.png,{label}")
    reader().attempt().expect(2, "large/0.png, small/0.png", "--image_dir")
    assert targets_of(reader(image_dir="small")) == CLASS_NUMBERS


def test_a_sample_of_a_shard_with_two_images(reader, folder):
    members = [*shard_members(), *((f"{number}.depth.png", b"") for number in range(12))]
    members = [(name.replace(".png", ".rgb.png") if content else name, content) for name, content in members]
    put_shard(folder / "train.tar", sorted(members, key=lambda member: int(member[0].split(".")[0])))
    reader().attempt().expect(2, "more than one image", "--path_column")
    assert targets_of(reader(path_column="rgb.png")) == CLASS_NUMBERS


IDS = np.random.default_rng(0).integers(1, 100, 400)


def llm_c_header(magic):
    return np.array([magic, 1, len(IDS)] + [0] * 253, "<i4").tobytes()


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (IDS.astype("u4").tobytes(), dict(token_dtype="uint32")),
        (IDS.astype("i8").tobytes(), dict(token_dtype="int64")),
        (IDS.astype("u1").tobytes(), dict(token_dtype="uint8")),
        (np.array([len(IDS), 0], "u4").tobytes() + IDS.astype("u2").tobytes(), dict(token_header=8)),
        (llm_c_header(20240520) + IDS.astype("u2").tobytes(), {}),
        (llm_c_header(20240801) + IDS.astype("u4").tobytes(), {}),
    ],
    ids=["uint32", "int64", "uint8", "a count first", "llm.c", "llm.c of 32 bits"],
)
def test_the_width_and_header_of_raw_tokens(content, flags, folder, tmp_path):
    def run(name, **changes):
        small = dict(experiment="transformer", width=8, num_layers=1, train_steps=2, mode="train")
        return Run(tmp_path / name, datadir=folder, **small | changes)

    put(folder / "train.bin", IDS.astype("u2").tobytes())
    expected = run("plain").train()
    put(folder / "train.bin", content)
    for flag, value in flags.items():
        run("refused").attempt().expect(2, f"--{flag} {value}")
    assert_close(run("told", **flags).train().weights(), expected.weights(), 0)


def test_a_tagged_file_with_its_tags_first(tmp_path):
    case = Case("tagger", tmp_path)
    expected = case.run(tag_columns=2).batches()
    for path in case.data.iterdir():
        path.write_text(
            "".join(" ".join(line.split()[1::-1]) + "\n" for line in path.read_text().splitlines())
        )
    case.run(tag_columns=None).attempt().expect(2, "the words would be A, B, C", "--word_column")
    torch.testing.assert_close(case.run(tag_columns=None, word_column=2).batches(), expected)


def test_a_tagged_file_with_comments_or_a_header(tmp_path):
    case = Case("tagger", tmp_path)
    expected, text = case.run().batches(), (case.data / "train.txt").read_text()
    (case.data / "train.txt").write_text("# id 1\tdomain=en\n" + text)
    torch.testing.assert_close(case.run().batches(), expected)
    (case.data / "train.txt").write_text("Word POS Tag\n" + text)
    case.run().attempt().expect(2, "begin with a header")
