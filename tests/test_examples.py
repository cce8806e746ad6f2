"""The Python examples, as a reader would run them."""

import itertools
import json
import sqlite3
import sys
from pathlib import Path

import pytest
from PIL import Image

from bench.idx import read_split
from harness import FASHION_MNIST, execute

ROOT = Path(__file__).parent.parent
VARIABLES = {"PYTHONPATH": ROOT / "python", "HF_HUB_OFFLINE": 1, "MLFLOW_DISABLE_TELEMETRY": "true"}


def result_of(name, folder, *arguments):
    """The number on its last line."""
    command = [sys.executable, ROOT / f"examples/{name}.py", *arguments]
    return float(execute(command, 400, env=VARIABLES, cwd=folder).expect(0).out.split()[-1])


def test_image_classification(tmp_path, unless):
    unless(FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    for split, stored in (("train", "train"), ("test", "t10k")):
        images, labels = read_split(FASHION_MNIST, stored)
        for label in (1, 7, 8):  # trousers, sneakers and bags
            (tmp_path / f"{split}/{label}").mkdir(parents=True)
            for number, image in enumerate(images[labels == label][:64]):
                Image.fromarray(image.reshape(28, 28)).save(tmp_path / f"{split}/{label}/{number}.png")
    assert result_of("image_classification", tmp_path, tmp_path) > 85


@pytest.mark.large
def test_text_classification(tmp_path):
    words = {"good": "great lovely superb fine wonderful", "bad": "awful boring terrible dull poor"}
    things = ["film", "old book", "show last night", "food at that place", "service", "hotel", "trip", "game"]
    rows = [
        f"{opening}the {thing} was {word},{label}\n"
        for label, text in words.items()
        for word, thing, opening in itertools.product(text.split(), things, ["", "I think "])
    ]
    (tmp_path / "reviews.csv").write_text("text,label\n" + "".join(rows))
    assert result_of("text_classification", tmp_path, "reviews.csv") > 90
    assert (tmp_path / "tuned/model.safetensors").exists()


@pytest.mark.large
def test_instruction_tuning(tmp_path):
    rows = [
        {"prompt": f"Say {number}" + ", please" * (number % 3), "reply": f"It is {number}."}
        for number in range(60)
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert result_of("instruction_tuning", tmp_path, "chats.jsonl") < 3


def test_segmentation(tmp_path):
    assert result_of("segmentation", tmp_path) > 0.8


def test_tabular(tmp_path):
    assert result_of("tabular", tmp_path) > 0.97


def test_diffusion(tmp_path):
    assert result_of("diffusion", tmp_path) < 0.4  # guessing no noise at all gives 1
    assert Image.open(tmp_path / "digits.png").size == (82, 82)


def test_mlflow(tmp_path):
    accuracy = result_of("track_with_mlflow", tmp_path)
    query = "select value from metrics where key = 'eval/accuracy' order by step"
    stored = [value for (value,) in sqlite3.connect(tmp_path / "mlflow.db").execute(query)]
    assert len(stored) == 5
    assert stored[-1] == pytest.approx(accuracy)
    assert accuracy > 85


def test_gan(tmp_path):
    command = ["trainrun", "-np", 2, "--oversubscribe", sys.executable, ROOT / "examples/gan.py"]
    output = execute(command, 400, env=VARIABLES, cwd=tmp_path).expect(0).out
    assert float(output.partition("from the ring")[2].split()[0]) < 0.3  # An untrained generator is 1.8 away.


def test_detection(tmp_path):
    assert result_of("detection", tmp_path) > 0.7


def test_sampling(tmp_path):
    assert result_of("sampling", tmp_path) > 0.9


def test_pretraining(tmp_path):
    assert result_of("pretraining", tmp_path) < 1
