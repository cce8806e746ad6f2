"""The README, the recipes and the tutorial, block by block, as a reader would type them."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from bench.throughput import torchrun
from harness import Run, assert_close, assert_identical, execute

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
VARIABLES = {"PYTHONPATH": ROOT / "python", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}


def follow(page, folder, prelude=""):
    """Returns the output of the blocks. One whose first line is a file's name is saved as that file."""
    output = ""
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if text.startswith("./run demo"):
            continue
        if named := re.match(r"# (\S+\.\w+)\n", text):
            (folder / named[1]).write_text(text)
        if language != "yaml":
            command = {"sh": ["bash", "-ec", text], "python": [sys.executable, "-c", prelude + text]}[
                language
            ]
            output += execute(command, env=VARIABLES, cwd=folder).expect(0).out
    return output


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
    prelude = """
import lockstep, peft, torch, transformers
sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=2, vocab_size=20)
base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
train = test = [dict(input_ids=ids, labels=ids) for ids in torch.randint(20, (8, 6))]
"""
    output = follow(ROOT / "docs/memory.md", tmp_path, prelude)
    assert "an array of 4 members" in output
    assert re.findall(r"backward recomputes (\d+) modules", output) == ["2", "8"]


def test_the_page_on_virtual_ranks(tmp_path):
    follow(ROOT / "docs/virtual-ranks.md", tmp_path)
    assert_identical(Run(tmp_path / "runs/one"), Run(tmp_path / "runs/two"))


def test_the_page_on_data(tmp_path):
    assert "the Mixture is read as 8 streams" in follow(ROOT / "docs/python-data.md", tmp_path)


def test_the_page_on_your_own_loop(tmp_path):
    output = follow(ROOT / "docs/own-loop.md", tmp_path)
    assert float(re.search(r"1 {'accuracy': ([\d.]+)", output)[1]) > 0.9


@pytest.mark.parametrize("number", [0, 1], ids=["DDP", "Accelerate"])
def test_a_ported_script_ends_with_its_originals_weights(number, tmp_path):
    text = re.findall(r"^```diff\n(.*?)^```", (ROOT / "docs/migrating.md").read_text(), re.M | re.S)[number]
    weights = []
    for other, launcher in (("+", torchrun(2)), ("-", ["trainrun", "-np", 2, sys.executable])):
        lines = [line[1:] for line in text.splitlines() if not line.startswith(other)]
        # Gloo's threads sometimes abort an orderly exit.
        ending = ["torch.distributed.barrier()", "import os", "os._exit(0)"] * (other == "+")
        (tmp_path / "train.py").write_text("\n".join(lines + ending))
        execute([*launcher, "train.py"], env=VARIABLES | {"GLOO_SOCKET_IFNAME": "lo"}, cwd=tmp_path).expect(0)
        weights.append(torch.load(tmp_path / "weights.pt"))
        (tmp_path / "weights.pt").unlink()
    assert_close(*weights)


def test_the_recipes(tmp_path):
    assert re.search(r"muon for \d+ weights", follow(ROOT / "docs/recipes.md", tmp_path))
    losses = Run(tmp_path / "runs/recipe").column("loss")
    assert losses[-1] < losses[0]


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
