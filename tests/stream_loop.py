"""A loop over streams that writes down the micro-batches of each step: python stream_loop.py JOBS_AS_JSON"""

import json
import os
import random
import signal
import sys
from pathlib import Path

import datasets
import torch
from torch.utils.data import IterableDataset, get_worker_info

import lockstep

SHARDS = [range(0, 9), range(0), range(100, 131), range(200, 203), range(300, 320)]


class Shards(IterableDataset):
    """Shuffles and filters its uneven shards, and packs the rest in pairs with a random number."""

    def __init__(self, seed=None):
        self.generator = random.Random(seed)

    def __iter__(self):
        info, shards = get_worker_info(), self.generator.sample(SHARDS, len(SHARDS))
        numbers = (number for shard in shards[info.id :: info.num_workers] for number in shard if number % 7)
        for pair in zip(numbers, numbers, strict=False):
            yield torch.tensor([*pair, random.randrange(1000)])


class Unaware(IterableDataset):
    """Ignores the worker's id, and is its own iterator."""

    def __iter__(self):
        self.rows = iter(torch.arange(1000, 1030)[:, None].repeat(1, 3))
        return self

    def __next__(self):
        return next(self.rows)


class Counted(IterableDataset):
    """Is endless, knows its position, and notes each read. It fails once or always where it is told to."""

    def __init__(self, folder="", fails_at=None, always=False, forgets=0):
        self.folder, self.position, self.fails_at, self.always, self.forgets = (
            folder,
            0,
            fails_at,
            always,
            forgets,
        )

    def state_dict(self):
        return {"position": torch.tensor(self.position)}

    def load_state_dict(self, state):
        self.position = 0 if self.forgets and state["position"] > self.forgets else int(state["position"])

    def __iter__(self):
        info = get_worker_info()
        while True:
            number, self.position = self.position * info.num_workers + info.id, self.position + 1
            if number == self.fails_at and (self.always or not Path("failed").exists()):
                Path("failed").touch()
                raise OSError("the server has gone away")
            with open(f"{self.folder}.reads", "a") as reads:
                print(number, file=reads)
            yield torch.tensor([number] * 3)


def of_files(kind):
    files = sorted(map(str, Path().glob(f"part-*.{kind}")))
    return datasets.load_dataset(kind, data_files=files, split="train", streaming=True, cache_dir="cache")


def as_triples(rows):
    return torch.tensor([[row["number"]] * 3 for row in rows])


def data_of(name, folder, **options):
    return {
        "shards": lambda: (Shards(**options), None),
        "unaware": lambda: (Unaware(), None),
        "counted": lambda: (Counted(folder, **options), None),
        "mixed": lambda: (lockstep.mix([Counted(folder), -torch.ones(4000, 3).long()], [0.75, 0.25]), None),
        "mixed with unaware": lambda: (lockstep.mix([Shards(1) + Unaware(), torch.zeros(9, 3).long()]), None),
        "mixed with forgetful": lambda: (
            lockstep.mix([-torch.ones(4000, 3).long(), Counted(folder, forgets=1)], [99, 1]),
            None,
        ),
        "parquet": lambda: (of_files("parquet").filter(lambda row: row["number"] % 5), as_triples),
        "skipping": lambda: (of_files("parquet").skip(9), as_triples),
        "shuffled json": lambda: (of_files("json").shuffle(seed=1, buffer_size=10), as_triples),
    }[name]()


def train(name, model_dir, options=None, leave_at=None, kill_at=None, **settings):
    job = lockstep.Job(
        model_dir=model_dir, device="cpu", **dict(global_batch_size=6, batch_size=2) | settings
    )
    learner = job.learner(model := torch.nn.Linear(3, 1), lr=1e-9)
    for step in job.steps(*data_of(name, model_dir, **options or {})):
        if step.number == leave_at:
            break
        if step.number == kill_at and job.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        step.update(learner, lambda batch: model(batch.float()).mean() / 1000)
        torch.distributed.all_gather_object(
            ranks := [None] * job.world_size, [b.tolist() for b in step.batches]
        )
        with open(f"{model_dir}.jsonl", "a") as file:
            if job.rank == 0:
                print(
                    json.dumps([step.number, step.epoch, [batch for own in ranks for batch in own]]),
                    file=file,
                )


if __name__ == "__main__":
    for arguments in json.loads(sys.argv[1]):
        train(**arguments)
