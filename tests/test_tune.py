"""--mode tune."""

import csv
import signal

import pytest
from safetensors.torch import load_file

from harness import Run, assert_close, wait_for

SPACE = """
lr: {low: 1e-3, high: 0.3, log: true}
momentum: {low: 0, high: 0.9}
hidden_sizes: [[8], [16, 8]]
"""


@pytest.fixture
def new_search(new_run, tmp_path):
    (tmp_path / "space.yaml").write_text(SPACE)
    flags = dict(
        mode="tune",
        search_space=tmp_path / "space.yaml",
        train_steps=None,
        epochs=9,
        max_array_size=3,
        log_steps=100,
        datadir=None,
        image_size=14,
        generated_samples=200,
        validation_fraction=0.5,
        lr_scheduler_type="cosine",
    )
    return lambda **changes: new_run(**flags | changes)


def history(run):
    rows = list(csv.DictReader((run.folder / "history.csv").open()))
    return [{name: cell for name, cell in row.items() if name != "runtime"} for row in rows]


def test_hyperband_keeps_the_best_and_they_go_on_from_their_weights(new_search, tmp_path):
    search = new_search().train(2)
    rows = history(search)
    assert [int(row["iterations"]) for row in rows] == [1] * 9 + [3] * 3 + [9] + [3] * 5 + [9] + [9] * 3
    accuracy = {row["id"]: float(row["result.accuracy"]) for row in rows[:9]}
    survivors = {row["id"] for row in rows[9:12]}
    assert min(accuracy[i] for i in survivors) >= max(accuracy[i] for i in accuracy.keys() - survivors)
    later = Run(next((search.folder / "arrays").glob("bracket-0-round-2-*")))
    assert later.checkpoints()[-1].name.endswith("63")
    assert len((later.folder / "timing.csv").read_text().splitlines()) == 1 + 6

    def solo(row):
        own = {name: row[f"params.{name}"] for name in ("lr", "momentum", "hidden_sizes")}
        return new_search(mode=None, search_space=None, max_array_size=None, **own).train()

    assert solo(rows[12]).column("loss", "eval")[-1] == pytest.approx(
        float(rows[12]["result.loss"]), abs=1e-8
    )
    again = Run(tmp_path / "again", config_file=search.folder / "best/params.yaml").train()
    assert_close(again.weights(), load_file(search.folder / "best/model.safetensors"))
    assert again.column("accuracy", "eval")[-1] == max(float(row["result.accuracy"]) for row in rows)


def test_a_search_resumes_after_a_kill_and_after_a_stop(new_search, tmp_path):
    whole, parts = new_search().train(), new_search()
    with parts.start(env={"TEST_SLEEP": 0.005}) as job:
        wait_for(lambda: list(parts.folder.glob("arrays/bracket-0-round-1-0/checkpoints/step-00000014")))
        job.process.kill()
    with parts.start(env={"TEST_SLEEP": 0.005}) as job:
        wait_for(lambda: list(parts.folder.glob("arrays/bracket-1-round-0-0/checkpoints/step-*")))
        job.process.send_signal(signal.SIGTERM)
        job.finish().expect(75)
    assert history(parts.train()) == history(whole)
    (tmp_path / "space.yaml").write_text(SPACE.replace("0.3", "0.2"))
    parts.attempt().expect(2, "another space")


def test_random_search_outlives_trials_that_diverge(new_search, tmp_path):
    (tmp_path / "space.yaml").write_text("lr: [1e200, 0.05]\nbatch_size: [16, 32]")
    search = new_search(
        search="random", trials=8, epochs=2, max_array_size=None, global_batch_size=None
    ).train()
    rows = history(search)
    assert len(rows) == 8
    assert {(row["params.lr"], row["early_stop"]) for row in rows} == {("1e200", "True"), ("0.05", "False")}
    assert len(list((search.folder / "arrays").iterdir())) == 2


@pytest.mark.parametrize(
    ("space", "words"),
    [
        ("lr: [1]\nmomentun: [0.5]", ["space.yaml:2", "momentum"]),
        ("lr: {low: 0, high: 1, log: true}", ["above 0"]),
        ("lr: {min: 0, high: 1}", ["'min'"]),
        ("momentum: {low: 0, high: 2}", ["space.yaml:1", "momentum"]),
        ("epochs: [1, 2]", ["can't be searched"]),
        ("lr: 0.1", ["list of choices"]),
        ("", ["one map"]),
    ],
)
def test_a_bad_space_is_refused_before_any_trial(space, words, new_search, tmp_path):
    (tmp_path / "space.yaml").write_text(space)
    search = new_search()
    search.attempt().expect(2, *words)
    assert not search.folder.exists()
