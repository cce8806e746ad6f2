import argparse
import json
import os
import time
import traceback

import torch
from torch import nn
from torch.utils.data import default_collate

import census.libraries
import census.written  # noqa: F401
import lockstep
from census import CASES

RATE, GLOBAL_BATCH, EPOCHS = 0.05, 8, 2


class PlainStep:
    def __init__(self, number):
        self.number = number

    def log(self, **_):
        pass


def modules_of(job):
    loss = job.arguments.get("loss")
    return nn.ModuleList([job.model, *[loss] * isinstance(loss, nn.Module)])


def train_plainly(job, batch_size):
    weights = [weight for weight in modules_of(job).parameters() if weight.requires_grad]
    weights += job.other_weights
    optimizer = job.arguments.get("optimizer", lambda weights: torch.optim.SGD(weights, RATE))(weights)
    scheduler = job.arguments.get("lr_scheduler", lambda _: None)(optimizer)
    collate = job.arguments.get("collate_fn", default_collate)
    size = GLOBAL_BATCH if job.sees_whole_batch else batch_size
    batches = [
        range(len(job.data))[first : first + GLOBAL_BATCH] for first in range(0, len(job.data), GLOBAL_BATCH)
    ]

    def closure():
        optimizer.zero_grad()
        parts = [ids[first : first + size] for first in range(0, len(ids), size)]
        total = 0
        for part in parts:
            loss = job.plain_loss(job.model, collate([job.data[index] for index in part]))
            loss = loss[0] / loss[1] if isinstance(loss, tuple) else loss * len(part) / len(ids)
            loss.backward()
            total += loss.detach()
        return total

    for number, ids in enumerate(batches * EPOCHS):  # noqa: B007
        optimizer.step(closure)
        if scheduler:
            scheduler.step()
        for callback in job.arguments.get("callbacks", ()):
            callback(PlainStep(number), job.model)


def built(name):
    torch.manual_seed(0)
    return CASES[name]()


def verdict_on(name, options, folder):
    expected, job, first = built(name), built(name), built(name)
    train_plainly(expected, options.batch_size)
    settings = dict(
        global_batch_size=GLOBAL_BATCH, batch_size=options.batch_size, shuffle=False, device="cpu"
    )
    settings |= dict(model_dir=folder, nproc=options.nproc) | (
        {} if "optimizer" in job.arguments else dict(lr=RATE)
    )
    if options.resume:  # The second call gets new objects, as a script that is run again does.
        lockstep.fit(first.model, first.data, **first.arguments, **settings, epochs=1)
        first = built(name)
    run = lockstep.fit(job.model, job.data, **job.arguments, **settings, epochs=EPOCHS)
    ours, theirs, start = (modules_of(one).state_dict() for one in (job, expected, first))
    try:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=job.tolerance)
        torch.testing.assert_close(job.state(), expected.state(), rtol=0, atol=job.tolerance)
    except AssertionError as error:
        return dict(verdict="different", engine=run.engine, detail=str(error))
    has_moved = any(
        nn.parameter.is_lazy(start[key]) or (theirs[key] - start[key]).abs().max() > 100 * job.tolerance
        for key, _ in modules_of(job).named_parameters()
    )
    return dict(verdict="equal" if has_moved else "untrained", engine=run.engine)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--batch-size", type=int, default=GLOBAL_BATCH)
    parser.add_argument("--nproc", type=int)
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--folder", required=True)
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    for name in options.names:
        began = time.monotonic()
        try:
            verdict = verdict_on(name, options, f"{options.folder}/{name}")
        except Exception:
            verdict = dict(verdict="refused", detail=traceback.format_exc())
        line = json.dumps(dict(name=name, seconds=round(time.monotonic() - began, 1)) | verdict)
        print("census", line, flush=True)
        with open(f"{options.folder}/verdicts-{os.getpid()}.jsonl", "a") as file:
            print(line, file=file)


main()
