"""Several copies of a model as one module, under torch.func.vmap."""

import copy

import torch
from torch import nn
from torch.func import functional_call, stack_module_state


class Stacked(nn.Module):
    def __init__(self, models: list[nn.Module]) -> None:
        super().__init__()
        parameters, self.statistics = stack_module_state(models)
        self.names, self.weights = list(parameters), nn.ParameterList(parameters.values())
        self.template = [copy.deepcopy(models[0]).to("meta")]  # in a list, so that it is no child

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Returns [members x batch, classes]."""
        state = dict(zip(self.names, self.weights, strict=True)), self.statistics
        return torch.vmap(lambda own: functional_call(self.template[0], own, x))(state).flatten(0, 1)
