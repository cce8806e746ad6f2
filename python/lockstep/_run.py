"""Reads the results in a run folder."""

import json
import math
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Line = dict[str, Any]
NO_CURVES = ("event", "step", "epoch", "member", "time", "rate", "count", "correct")
SEAL_KEY = "lockstep.crc32"
PREDICTIONS_FILE = "predictions.safetensors"
LOSS_PREFIX = "lockstep_loss."  # Files have this before the names of the loss's own tensors.


def passes_checksum(path: Path, digits: str) -> bool:
    """Returns whether the file matches its CRC-32 `digits`, as worker/checkpoint/sealed_file.h defines it."""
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


class Run:
    """A Run is the result of lockstep.fit.

    path: the run folder.
    command: the trainrun command line that it ran.
    engine: "graph" if the model ran as an exported graph, and "eager" if it ran as Python.
    history: the lines of metrics.jsonl; in a search, those of the best trial's last array.
    member: the best member of an array; otherwise None.
    export: which weights the model has got: "best" with early stopping, and otherwise "latest".
    metrics: that member's evaluation line for those weights; empty if nothing was evaluated.
    lora_alpha: the alpha that those weights were trained with, if the setting was given.
    """

    def __init__(self, path: Path, command: list[str], engine: str = "graph") -> None:
        self.path, self.command, self.engine = path, command, engine
        result = json.loads((path / "result.json").read_text())
        self._trained: Path = path / result["folder"]
        self.history = lines_in(self._trained / "metrics.jsonl")
        self.member: int | None = result.get("member")
        self.export: str = result["export"]
        self.lora_alpha: float | None = result.get("lora_alpha")
        evaluations = [
            line for line in self.history if (line["event"], line.get("member")) == ("eval", self.member)
        ]
        of_export = [line for line in evaluations if line["step"] == result.get("step")]
        self.metrics: Line = (of_export or evaluations or [{}])[-1]

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.metrics})"

    def weights(self, export: str = "latest") -> dict[str, torch.Tensor]:
        """Returns the state dict at the end of the run, or with "best", at the best evaluation."""
        return {
            name: tensor for name, tensor in self.tensors(export).items() if not name.startswith(LOSS_PREFIX)
        }

    def tensors(self, export: str) -> dict[str, torch.Tensor]:
        """Returns all that the export holds, which may include the weights of the loss."""
        from safetensors import safe_open
        from safetensors.torch import load_file

        suffix = "" if self.member is None else f"-{self.member}"
        path = self._trained / f"export/{export}/model{suffix}.safetensors"
        with safe_open(path, "pt") as file:
            frozen, seal = map(file.metadata().get, ("lockstep.frozen", SEAL_KEY))
        if seal and not passes_checksum(path, seal):
            raise ValueError(f"{path} fails its checksum; the call that trained it rebuilds it")
        return (load_file(self._trained / Path(frozen).name) if frozen else {}) | load_file(path)

    def plot(self) -> "Figure":
        """Plots each metric in training and evaluation, with a curve for each member. It needs matplotlib."""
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
