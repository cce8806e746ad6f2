"""A run folder, as Python reads it."""

import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Line = dict[str, Any]
NO_CURVES = ("event", "step", "epoch", "member", "time", "rate", "count", "correct")
SEAL_KEY = "lockstep.crc32"


def passes_checksum(path: Path, digits: str) -> bool:
    """worker/checkpoint/sealed_file.h describes it."""
    with path.open("rb") as file:
        header = (length := file.read(8)) + file.read(int.from_bytes(length, "little"))
        crc = zlib.crc32(
            header.replace(f'"{SEAL_KEY}":"{digits}"'.encode(), f'"{SEAL_KEY}":"00000000"'.encode())
        )
        while piece := file.read(1 << 20):
            crc = zlib.crc32(piece, crc)
    return f"{crc:08x}" == digits


def lines_in(path: Path) -> list[Line]:
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


class NewLines:
    """The lines that a run's metrics.jsonl gains from now on, or those of a search's arrays."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.places: dict[Path, tuple[int, int]] = {}  # the file's inode, and how far it has been read
        self.seen: set[int] = set()  # a start rewrites the file with the lines that it keeps
        for _ in self:
            pass

    def __iter__(self) -> Iterator[Line]:
        for path in [*self.folder.glob("metrics.jsonl"), *sorted(self.folder.glob("arrays/*/metrics.jsonl"))]:
            with path.open("rb") as file:
                inode = os.fstat(file.fileno()).st_ino
                known, offset = self.places.get(path, (inode, 0))
                file.seek(offset if known == inode else 0)
                *lines, unfinished = file.read().split(b"\n")
                self.places[path] = (inode, file.tell() - len(unfinished))
            for line in lines:
                if hash(line) not in self.seen:
                    self.seen.add(hash(line))
                    yield json.loads(line)


class Run:
    """What lockstep.fit returns.

    path: the run folder.
    command: the trainrun command line that it ran.
    history: the lines of metrics.jsonl; in a search, those of the best trial's last array.
    member: the best member of an array; otherwise None.
    export: which weights the model has got: "best" with early stopping, and otherwise "latest".
    metrics: that member's evaluation line for those weights; empty if nothing was evaluated.
    """

    def __init__(self, path: Path, command: list[str]) -> None:
        self.path, self.command = path, command
        best = json.loads((path / "best/info.json").read_text()) if (path / "search.json").exists() else None
        self._trained = path / "arrays" / best["array"] if best else path
        self.history = lines_in(self._trained / "metrics.jsonl")
        self.member: int | None = None
        if any("member" in line for line in self.history):
            self.member = best["member"] if best else self._best_member()
        self.export, self.metrics = "latest", self._last("eval", self.member)
        info = self._trained / f"export/best/info{self._suffix}.json"
        if int(self._settings.get("trainer.early_stopping_patience", 0)) > 0 and info.exists():
            self.export = "best"
            self.metrics = (
                self._last("eval", self.member, json.loads(info.read_text())["step"]) or self.metrics
            )

    @property
    def _suffix(self) -> str:
        return "" if self.member is None else f"-{self.member}"

    @property
    def _settings(self) -> dict[str, str]:
        """All that the run had, by key and as in params.yaml."""
        return self._manifest()["settings"]

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.metrics})"

    def _last(self, event: str, member: int | None, step: int | None = None) -> Line:
        lines = (
            line for line in reversed(self.history) if (line["event"], line.get("member")) == (event, member)
        )
        return next((line for line in lines if step in (None, line["step"])), {})

    def _manifest(self) -> Any:
        return json.loads(max(self._trained.glob("checkpoints/step-*[0-9]/manifest.json")).read_text())

    def _best_member(self) -> int:
        """As the trainer ranks them; or, if nothing was evaluated, by the last training loss."""
        stored = self._manifest()

        def standing(member: int) -> tuple[bool, float, float]:
            state = (stored["state"].get("members", []) + [{}] * stored["members"])[member]
            loss = (self._last("eval", member) or self._last("train", member)).get("loss")
            return (
                "diverged_step" not in state,
                state.get("score", -math.inf),
                -math.inf if loss is None else -loss,
            )

        return max(range(stored["members"]), key=standing)

    @property
    def lora_alpha(self) -> float | None:
        """That of weights(), if the setting was given."""
        alphas = json.loads(self._settings.get("task.lora_alpha", "[]"))
        return (alphas[self.member or 0] if alphas else None) if isinstance(alphas, list) else alphas

    def weights(self, export: str = "latest") -> dict[str, torch.Tensor]:
        """The state dict at the end, or with "best", at the best evaluation."""
        from safetensors import safe_open
        from safetensors.torch import load_file

        path = self._trained / f"export/{export}/model{self._suffix}.safetensors"
        with safe_open(path, "pt") as file:
            frozen, seal = map(file.metadata().get, ("lockstep.frozen", SEAL_KEY))
        if seal and not passes_checksum(path, seal):
            raise ValueError(f"{path} fails its checksum; the call that trained it rebuilds it")
        return load_file(path) | (load_file(self._trained / Path(frozen).name) if frozen else {})

    def plot(self) -> "Figure":
        """A curve for each metric, in training and evaluation, and for each member. Needs matplotlib."""
        from matplotlib import pyplot

        curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
        for line in self.history:
            label = line["event"] + (f", member {line['member']}" if "member" in line else "")
            for name, value in line.items():
                if name not in NO_CURVES and value is not None:
                    curves.setdefault(name, {}).setdefault(label, []).append((line["step"], value))

        columns = max(1, min(3, len(curves)))
        rows = math.ceil(len(curves) / columns)
        figure = pyplot.figure(figsize=(4 * columns, 3 * rows), layout="constrained")
        for place, (name, series) in enumerate(curves.items(), start=1):
            axes = figure.add_subplot(rows, columns, place, xlabel="step")
            axes.set_title(name, parse_math=False)
            for label, points in series.items():
                axes.plot(*zip(*points, strict=True), label=label, marker="." if len(points) < 50 else None)
            axes.legend(fontsize="small")
        return figure
