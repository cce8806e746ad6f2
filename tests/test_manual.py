"""The README, the recipes and the tutorial, block by block, as a reader would type them."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from harness import execute

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
VARIABLES = {"PYTHONPATH": ROOT / "python", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}


def follow(page, folder, not_run=("yaml",)):
    """A block whose first line is a file's name is saved as that file."""
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if text.startswith("./run demo"):
            continue
        if named := re.match(r"# (\S+\.\w+)\n", text):
            (folder / named[1]).write_text(text)
        if language not in not_run:
            program = {"sh": ["bash", "-e"], "python": [sys.executable]}[language]
            execute([*program, "-c", text], env=VARIABLES, cwd=folder).expect(0)


def test_the_demo():
    output = (
        execute([ROOT / "run", "demo", "--target_accuracy=90"], timeout=600, env={"LOCKSTEP_BUILD": "cpu"})
        .expect(0)
        .out
    )
    shutil.rmtree(re.search(r"the weights are in (.*/runs/demo-[^/]*)/export", output)[1])


def test_the_readme(tmp_path):
    follow(ROOT / "README.md", tmp_path)
    execute(["trainrun", "report", tmp_path / "runs/mine"]).expect(0)
    assert "lr=0.03" in (tmp_path / "runs/mine/report.html").read_text()


def test_the_page_on_memory(tmp_path):
    follow(ROOT / "docs/memory.md", tmp_path, not_run=["python"])
    assert "recompute: [auto]" in (tmp_path / "runs/recompute/params.yaml").read_text()


def test_the_page_on_virtual_ranks(tmp_path):
    follow(ROOT / "docs/virtual-ranks.md", tmp_path)
    assert "virtual_ranks: 8" in (tmp_path / "runs/one/params.yaml").read_text()


def test_the_recipes(tmp_path):
    follow(ROOT / "docs/recipes.md", tmp_path)
    assert "optimizer: muon" in (tmp_path / "runs/recipe/params.yaml").read_text()


def test_the_tutorial(tmp_path):
    try:
        follow(ROOT / "docs/tutorial.md", tmp_path)
    finally:
        execute(["trainrun", "stop", tmp_path / "runs/shapes"])
    assert len(list((tmp_path / "runs/shapes/starts").glob("*.json"))) >= 2
    assert "lr=0.01" in (tmp_path / "runs/rates/report.html").read_text()
    assert (tmp_path / "runs/shapes/predictions.csv").read_text().count(",ellipse,") == pytest.approx(
        200, abs=40
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
