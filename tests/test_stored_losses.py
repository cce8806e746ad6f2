"""The default float32 kernels keep the losses that are stored in fixtures/losses.json.

PyTorch is the oracle in float64, where few of these kernels run. After a change that is meant, renew
the losses with `PYTHONPATH=. ./run exec python tests/test_stored_losses.py`, and say why in the commit.
"""

import json
import tempfile
from pathlib import Path

import pytest

from harness import Run

STORED = Path(__file__).parent / "fixtures/losses.json"
COMMON = dict(fake_data=True, generated_samples=64, mode="train", train_steps=6, batch_size=16, log_steps=1,
              lr_scheduler_type="constant", device="cpu", num_threads=1)  # fmt: skip
TEXT = dict(width=32, num_layers=2, sequence_length=24, vocab_size=200, lr=0.003, warmup_steps=0)
RUNS = {
    "mlp": dict(experiment="mnist", model="mlp", lr=0.05),
    "convolutions": dict(experiment="mnist", lr=0.01),
    "resnet": dict(experiment="cifar10", lr=1e-4, batch_size=8, train_steps=3),
    "mobilenet": dict(
        experiment="cifar10", model="mobilenet_v3_small", image_size=64, lr=1e-4, train_steps=3
    ),
    "transformer": TEXT | dict(experiment="transformer"),
    "bert": TEXT | dict(experiment="bert"),
}
# Instruction sets sum in different orders, so the last bits may differ between processors.
TOLERANCE = 1e-4


def losses(name, folder):
    return Run(folder, **COMMON | RUNS[name]).train().column("loss")


@pytest.mark.parametrize("name", RUNS)
def test_the_losses_are_the_stored_ones(name, tmp_path):
    assert losses(name, tmp_path) == pytest.approx(json.loads(STORED.read_text())[name], rel=TOLERANCE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f'  "{name}": {json.dumps(losses(name, Path(scratch, name)))}' for name in RUNS]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
