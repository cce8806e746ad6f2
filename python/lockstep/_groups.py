"""Turns the parameters and modules in a param_groups `match` into name patterns for the trainer."""

import glob
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from lockstep._errors import TrainingError


def patterns_of(match: Any, names: Mapping[int, str]) -> list[str]:
    if isinstance(match, str):
        return [match]
    if isinstance(match, nn.Module):
        return patterns_of(match.parameters(), names)
    if isinstance(match, torch.Tensor):
        if id(match) not in names:
            raise TrainingError(
                f"param_groups: a tensor of shape {list(match.shape)} is no parameter of the model"
            )
        # PyTorch's optimizers pass over frozen parameters too.
        return [glob.escape(names[id(match)])] * match.requires_grad
    if not isinstance(match, Iterable):
        raise TrainingError(f"param_groups: match takes patterns, parameters and modules, not {match!r}")
    if isinstance(match, tuple) and len(match) == 2 and isinstance(match[0], str) and id(match[1]) in names:
        return patterns_of(match[1], names)  # The pair is an item of named_parameters().
    return [pattern for part in match for pattern in patterns_of(part, names)]


def with_patterns(groups: Any, model: nn.Module) -> Any:
    """Returns `groups` with each `match` as patterns. Anything unknown stays, for the trainer to refuse."""
    if isinstance(groups, str) or not isinstance(groups, Iterable):
        return groups
    names = {id(parameter): name for name, parameter in model.named_parameters()}

    def converted(group: Any, number: int) -> Any:
        if not isinstance(group, Mapping):
            raise TrainingError(
                "param_groups: each group is a dict, such as {'match': model.head, 'lr_scale': 10}"
            )
        plain = {
            key: value.tolist() if hasattr(value, "tolist") else value
            for key, value in group.items()
            if key != "match"
        }
        if "params" in group:
            raise TrainingError(
                "param_groups: give a group's parameters as its 'match', and its rate as 'lr_scale'"
            )
        if not (patterns := patterns_of(group.get("match", ()), names)):
            raise TrainingError(f"param_groups: the 'match' of group {number} holds no parameter that trains")
        # The patterns are sorted, because a set of parameters has another order in each process.
        return plain | {"match": sorted(set(patterns))}

    listed = [groups] if isinstance(groups, Mapping) else groups
    return [converted(group, number) for number, group in enumerate(listed, start=1)]
