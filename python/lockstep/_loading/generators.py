"""Finds the objects that a data set holds, and seeds the random number generators among them."""

import collections
import hashlib
import logging
import random
import struct
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lockstep._namespaces import CONTAINERS, PLAIN, code_within, entries_of, items_of
from lockstep._origins import is_users_code
from lockstep._samples import seed_generators
from lockstep._state_codec import GENERATORS

LEAVES = (*PLAIN, torch.Tensor, np.ndarray, logging.Logger)
GLOBAL_GENERATORS = {id(one) for one in (random._inst, np.random.mtrand._rand, torch.default_generator)}


def held_by(value: Any) -> Iterator[Any]:
    if isinstance(value, CONTAINERS):
        yield from (item for _, item in items_of(value))
    elif isinstance(value, types.ModuleType | type) and not (
        isinstance(value, type) and is_users_code(value)
    ):
        yield from (item for item in vars(value).values() if isinstance(item, GENERATORS))
    elif not isinstance(value, types.FunctionType) and not isinstance(value, GENERATORS):
        yield from getattr(value, "__dict__", {}).values()
        yield from type(value).__mro__
    yield from (item for entries in entries_of(value).values() for item in entries.values())
    yield from code_within(value)
    if isinstance(value, types.BuiltinMethodType):
        yield value.__self__


def objects_in(*roots: Any) -> Iterator[Any]:
    """Yields what the roots hold, within libraries' objects too, in the same order in every process."""
    pending, seen = collections.deque(roots), dict[int, Any]()
    while pending:
        if not isinstance(value := pending.popleft(), LEAVES) and id(value) not in seen:
            seen[id(value)] = value
            pending += held_by(value)
            yield value


def generators_in(*roots: Any) -> list[Any]:
    return [
        one for one in objects_in(*roots) if isinstance(one, GENERATORS) and id(one) not in GLOBAL_GENERATORS
    ]


def seed_all(generators: Sequence[Any], *key: int) -> None:
    """Seeds the global generators and these, each differently."""
    seed_generators(*key)
    for place, generator in enumerate(generators):
        digest = hashlib.blake2b(struct.pack(f"<{len(key) + 1}q", *key, place), digest_size=4, person=b"held")
        seed = int.from_bytes(digest.digest())
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)
