"""Uses the engine in one process with packages that bring their own libjpeg, Protobuf, OpenSSL and zlib.

python beside_others.py first|last says when the engine is loaded.
"""

import io
import ssl
import sys
import tempfile

import torch

import lockstep
from lockstep._engine import engine

if sys.argv[1] == "first":
    engine()

import pyarrow
import pyarrow.parquet
import torchvision
from PIL import Image


class Photos:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        Image.new("L", (8, 8), 30 * index).save(file := io.BytesIO(), "JPEG")
        pyarrow.parquet.write_table(pyarrow.table({"jpeg": [file.getvalue()]}), table := io.BytesIO())
        jpeg = pyarrow.parquet.ParquetFile(table).read(use_threads=False)["jpeg"][0].as_py()
        return torchvision.transforms.functional.to_tensor(Image.open(io.BytesIO(jpeg))).flatten(), index // 4


print(engine().__file__, ssl.OPENSSL_VERSION)
with tempfile.TemporaryDirectory() as folder:
    model, settings = torch.nn.Linear(64, 2), dict(lr=0.05, batch_size=4, epochs=30, device="cpu")
    run = lockstep.fit(model, Photos(), engine="eager", nproc=2, model_dir=f"{folder}/fit", **settings)
    job = lockstep.Job(model_dir=f"{folder}/job", **settings)
    learner = job.learner(model)
    for step in job.steps(Photos()):
        values = step.update(
            learner, lambda batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        )
    assert values["loss"] < run.history[-1]["loss"] + 0.1 < 0.7

    try:
        lockstep.Job(epohcs=1)
    except lockstep.TrainingError as error:  # The engine's C++ has thrown this.
        refusal = str(error)
    assert "did you mean" in refusal
