"""Makes the command with which Python ranks run a call's model as it is written."""

import contextlib
import dataclasses
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from lockstep._collator import Collator
from lockstep._devices import release_memory
from lockstep._folders import DATA_FILE
from lockstep._launch import flags_of, torch_switches
from lockstep._loading.columns import MOST_SHARED_BYTES, table_of
from lockstep._loading.forks import in_a_copy
from lockstep._loading.server import new_address, serving
from lockstep._loading.source import Served, Source, only_stacks
from lockstep._loading.tree_worker import TreeWorker
from lockstep._loading.worker import with_expected_samples
from lockstep._recipe import Recipe, store_recipe
from lockstep._samples import is_stream
from lockstep._state import PythonState
from lockstep._supervised import Supervised
from lockstep._trees import moved, tensors_in


def give_shapes_to_lazy_modules(recipe: Recipe) -> None:
    """Calls a lazy model here, so that it draws its weights from the user's generator as it would in
    PyTorch."""
    model, source = recipe.model, recipe.source
    data = source.eval if source.train is None else source.train
    if data is None or not any(map(nn.parameter.is_lazy, model.parameters())):
        return

    def first_batch() -> Any:
        items = list(itertools.islice(data, 2)) if is_stream(data) else [data[0], data[1 % len(data)]]
        return Collator.of(model, source.collate_fn)(items)

    batch = first_batch() if type(data) is TensorDataset else in_a_copy(first_batch)
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            Supervised(model.eval(), None).predict(moved(batch, next(model.parameters()).device))
    finally:
        for module, mode in modes:
            module.training = mode


class EagerCall:
    engine = "eager"

    def __init__(self, recipe: Recipe, settings: Mapping[str, Any], is_local: bool) -> None:
        self.address = new_address() if is_local else None
        self.recipe, self.has_evaluation = recipe, recipe.source.eval is not None
        self.settings = (
            torch_switches() | dict(settings) | {"engine": "eager", "model": name_of(recipe.model)}
        )

    @contextlib.contextmanager
    def preparing(self, scratch: Path) -> Iterator[None]:
        give_shapes_to_lazy_modules(self.recipe)
        self.recipe.source.take_digests()
        # The ranks compare what collate_fn makes, so it needs no digest here.
        self.data_digests = (self.recipe.source.training_digest, "")
        yield

    def release_memory(self) -> None:
        if torch.cuda.is_initialized():  # Otherwise there is too little to be worth a collection.
            release_memory()

    def mark(self) -> Any:
        """Returns what tells this call from others, apart from its weights and its data's digests."""
        return PythonState(self.recipe.roots(None), watches=False).description()

    def source_for_ranks(self) -> Source:
        """On this host, a rank gets only small tables. The rest of the data stays here, and is served."""
        if self.address is None:
            return with_expected_samples(self.recipe.source)
        source, splits = self.recipe.collating_source(), dict[str, Any]()
        for split, data in source.splits().items():
            collate = source.collate_for(split)
            table = table_of(data, collate) if collate and only_stacks(collate) else None
            is_sent = table is not None and (
                table.nbytes() <= MOST_SHARED_BYTES or not all(t.is_cpu for t in tensors_in(table.columns))
            )
            splits[split] = table if is_sent else Served.of(source, split, self.address)
        return dataclasses.replace(
            source, **splits, collate_fn=None, eval_collate_fn=None, worker_init_fn=None
        )

    def serving(self) -> contextlib.AbstractContextManager[None]:
        if self.address is None:
            return contextlib.nullcontext()
        return serving(self.address, self.recipe.collating_source(), TreeWorker)

    def command(self, folder: Path) -> list[str]:
        """Returns trainrun's last options, and the program with its flags."""
        path = folder / "fit" / DATA_FILE
        for archive in folder.glob("fit/*.pt2"):  # A graph that failed before its first checkpoint left this.
            archive.unlink()
        store_recipe(dataclasses.replace(self.recipe, source=self.source_for_ranks()), path)
        search_path = dict.fromkeys([*map(os.path.abspath, sys.path), str(Path(__file__).parents[1])])
        # Without a fixed hash seed, each rank would go through a set in another order.
        variables = {
            "PYTHONPATH": os.pathsep.join(search_path),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
        }
        options = [word for name, value in variables.items() for word in ("-x", f"{name}={value}")]
        return [
            *options,
            sys.executable,
            "-u",
            "-m",
            "lockstep._rank",
            str(path),
            *flags_of(self.settings | {"model_dir": folder}),
        ]


def name_of(model: nn.Module) -> str:
    return re.sub(r"\W", "", type(model).__name__)
