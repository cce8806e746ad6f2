"""Runs predict in a rank."""

from typing import Any

import torch

from lockstep._errors import STOPPED, DataError
from lockstep._predictions import is_list_of_samples, predictions_in
from lockstep._rank.collectives import as_one_process
from lockstep._rank.evaluation import evaluate
from lockstep._rank.loader import Loader, MicroBatch
from lockstep._rank.process import Process, packed, unpacked
from lockstep._rank.replica import Replica
from lockstep._rank.scores import concatenated, on_the_host
from lockstep._rank.settings import autocast_for, evaluation_batch_size
from lockstep._recipe import Recipe
from lockstep._supervised import Supervised
from lockstep._trees import tensors_in

PROBED_SAMPLES = 16


def predict(process: Process, settings: Any, recipe: Recipe) -> Any:
    """Returns the model's first output for every sample, on every rank. Collective."""
    model = recipe.model.to(process.device)
    supervised, replica = Supervised(model, None), Replica(process, recipe.roots(None), [])
    loader = Loader(process, settings, recipe.collating_source(), "eval")
    autocast = autocast_for(process, settings)

    def compute(batch: MicroBatch) -> bytearray:
        with autocast(), as_one_process():
            predictions = predictions_in(supervised.predict(batch.data))
        first = predictions if is_list_of_samples(predictions) else next(tensors_in(predictions), None)
        if first is None or len(first) != batch.rows:
            raise DataError(f"the model's first output has no row for each of {batch.rows} samples")
        return packed(on_the_host(first))

    def run(batch_size: int, ids: torch.Tensor) -> Any:
        start = replica.now()
        local = evaluate(
            process, replica, [model], loader, ids, batch_size, compute, process.engine.stop_wanted
        )
        replica.go_back_to(start)
        if local is None:
            raise SystemExit(STOPPED)
        return concatenated(
            [unpacked(part) for of_rank in process.meet("the predictions", local) for part in of_rank]
        )

    size = evaluation_batch_size(settings)
    outputs = run(size, every := torch.arange(len(loader)))
    # Outputs whose sizes vary have the padding of their micro-batch, unless each sample runs alone.
    is_padded = isinstance(outputs, list) and isinstance(outputs[0], torch.Tensor)
    if size > 1 and isinstance(outputs, torch.Tensor) and loader.about.collates:
        alone = run(1, every[:: -(-len(every) // PROBED_SAMPLES)])
        is_padded = isinstance(alone, list) or alone.shape[1:] != outputs.shape[1:]
    return run(1, every) if size > 1 and is_padded else outputs
