"""Has all that the data processes need of one call."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from lockstep._collator import Collator
from lockstep._fingerprints import data_digest, function_digest
from lockstep._loading.forks import new_memory
from lockstep._loading.sampling import Sampled
from lockstep._metrics import Metrics
from lockstep._samples import Collate, is_stream

SPLITS = ("train", "eval")
PARTS = (*SPLITS, "collate_fn", "metrics")  # A data_source's function gives some of these.


@dataclasses.dataclass
class Source:
    train: Any = None
    eval: Any = None
    collate_fn: Collate | None = None
    metrics: Metrics | None = None
    eval_collate_fn: Collate | None = None  # This is set only where evaluation has another one.
    worker_init_fn: Callable[[int], object] | None = None
    training_digest: str = ""  # covers all that `train` holds
    evaluation_digest: str = ""  # covers all that `eval` holds, and `metrics`
    # A source that is pickled for other hosts brings the digest of each split's probed samples.
    expected: dict[str, int] = dataclasses.field(default_factory=dict)
    # These descriptors are of memory in which the data processes of one host share each split's columns.
    tables: dict[str, int] = dataclasses.field(default_factory=dict)

    def open_tables(self) -> None:
        self.tables = self.tables or {split: new_memory() for split in SPLITS}

    def splits(self) -> dict[str, Any]:
        return {split: data for split in SPLITS if (data := getattr(self, split)) is not None}

    def collate_for(self, split: str) -> Collate | None:
        return self.eval_collate_fn if split == "eval" and self.eval_collate_fn else self.collate_fn

    def collated_by(self, wrap: Callable[[Collate | None], Collate]) -> "Source":
        """Returns a copy whose collate functions are what `wrap` makes of these."""
        collate_fn, eval_collate_fn = (wrap(self.collate_for(split)) for split in SPLITS)
        return dataclasses.replace(self, collate_fn=collate_fn, eval_collate_fn=eval_collate_fn)

    def take_digests(self, staged: bool = False) -> None:
        """Computes the digests. It must run before any fetch, which may leave traces in a data set.

        A data_source's function may stage its files at each start. Its collate_fn is known by its code, while
        fit compares the batches that a collate_fn makes.
        """
        if self.train is not None and not self.training_digest:
            collator = function_digest(self.collate_fn) if staged else ""
            self.training_digest = data_digest(self.train, staged) + collator
            self.evaluation_digest = data_digest(self.eval, staged) + function_digest(self.metrics)


def only_stacks(collate: Collate | None) -> bool:
    return collate in (None, default_collate) or (
        isinstance(collate, Collator) and collate.collate_fn is None
    )


@dataclasses.dataclass
class Served:
    """Stands in a rank for a data set that stays in the script which has called fit."""

    name: str
    size: int | None  # A stream has no size.
    collates: bool
    address: str = ""

    @staticmethod
    def of(source: Source, split: str, address: str = "") -> "Served":
        data = getattr(source, split)
        name = type(data.data if isinstance(data, Sampled) else data).__name__
        return Served(
            name, None if is_stream(data) else len(data), not only_stacks(source.collate_for(split)), address
        )
