"""trainrun report, and names that must stay text."""

import csv
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from harness import Run, execute, write_images

HOSTILE = "=1+1,<img src=x onerror=\"alert('é')\">&amp;"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.elements, self.texts = [], []
        execute(["trainrun", "report", folder]).expect(0, "report.html")
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def curves(self, title):
        """Each as its points' heights."""
        start = next(
            i for i, (_, attributes) in enumerate(self.elements) if attributes.get("aria-label") == title
        )
        end = next((i for i in range(start, len(self.elements)) if self.elements[i][0] == "figure"), None)
        lines = [attributes["points"] for tag, attributes in self.elements[start:end] if tag == "polyline"]
        return [[-float(point.split(",")[1]) for point in line.split()] for line in lines]


def test_the_report_shows_members_starts_and_ranks(new_run):
    run = new_run(lr=[0.01, 0.2]).train(2, train_steps=9).train()
    with (run.folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"event":"train","step":21,"lo')
    page = Page(run.folder)
    for member, curve in enumerate(page.curves("Training loss")):
        assert np.corrcoef(curve, run.column("loss")[member::2])[0, 1] > 0.999
    assert [len(curve) for curve in page.curves("Test accuracy")] == [4, 4]
    assert len(page.curves("Throughput, samples a second")) == 1
    text = "|".join(page.texts)
    for words in ("1: lr=0.2", "rank 1 on ", "|0|9|finished", "|9|20|finished", "trainer.momentum|0.9"):
        assert words in text
    widths = [
        float(a["style"][6:].split("%")[0])
        for _, a in page.elements
        if a.get("style", "").startswith("width:")
    ]
    assert sum(widths) == pytest.approx(200, abs=0.1)


def test_names_stay_text_and_the_page_loads_nothing(tmp_path):
    for name in (HOSTILE, "plain"):
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("L", (4, 4)).save(tmp_path / "data" / name / "a.png")
    run = Run(tmp_path / HOSTILE, model="mlp", datadir=tmp_path / "data", mode="train", train_steps=1).train()
    page = Page(run.folder)
    assert page.texts.count(HOSTILE) == 2
    assert f"{HOSTILE}, plain" in page.texts
    assert not {tag for tag, _ in page.elements} & {"img", "script", "link"}
    assert not [attributes for _, attributes in page.elements if attributes.keys() & {"src", "href"}]


def test_names_stay_one_cell_of_text_in_csv_files(tmp_path):
    write_images(tmp_path / "data" / 'a,"b')
    (tmp_path / "space.yaml").write_text("lr: [0.1]")
    flags = dict(mode="tune", search="random", trials=1, num_epochs=1, search_space=tmp_path / "space.yaml")
    run = Run(
        tmp_path / "run", experiment="multitask", model="mlp", datadir=tmp_path / "data", **flags
    ).train()
    with (run.folder / "history.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert row['result.a,"b/accuracy'] == row["result.accuracy"]
    execute(["trainrun", "report", run.folder]).expect(2, "several runs", "arrays/")


def test_a_folder_without_a_run_is_refused(tmp_path):
    execute(["trainrun", "report", tmp_path]).expect(2, "no params.yaml")
