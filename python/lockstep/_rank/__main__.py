"""Is the program of each rank that fit or predict starts: python -m lockstep._rank RECIPE FLAGS..."""

# ruff: noqa: E402
import gc

gc.disable()  # The imports leave no garbage, and looking for some would take a third of their time.

import os
import sys
from pathlib import Path

from safetensors.torch import save_file

from lockstep._engine import engine
from lockstep._launch import DATA_PROCESS_VARIABLE
from lockstep._rank.collectives import offer_collectives
from lockstep._rank.fit import Fit
from lockstep._rank.predict import predict
from lockstep._rank.process import Process, report_exceptions
from lockstep._rank.settings import word_of
from lockstep._recipe import load_recipe
from lockstep._run import PREDICTIONS_FILE
from lockstep._state_codec import Encoder


def main(path: Path, flags: list[str]) -> None:
    report_exceptions()
    settings = engine().Settings(flags)
    process = Process.join(settings)
    os.environ[DATA_PROCESS_VARIABLE] = "1"  # A module that the recipe imports must start no job.
    recipes = [load_recipe(path, process.device) for _ in range(settings.members)]
    gc.freeze()
    gc.enable()
    offer_collectives(process)
    if word_of(settings, "mode") != "predict":
        return Fit(process, settings, recipes).run()
    encoder = Encoder()
    text, tensors = encoder.finish(encoder.encode(predict(process, settings, recipes[0])))
    if process.rank == 0:
        copies = {name: tensor.clone() for name, tensor in tensors}  # A file's tensors may share no memory.
        save_file(copies, Path(word_of(settings, "model_dir"), PREDICTIONS_FILE), {"outputs": text})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
