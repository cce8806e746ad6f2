"""torch.compile for the peers, at its full speed or not at all."""

from collections.abc import Callable
from typing import Any

import torch


def compile_peer(code: Callable[..., Any], device: str = "cpu") -> Callable[..., Any]:
    if device == "cuda":
        return torch.compile(code, mode="reduce-overhead")

    from torch._inductor.cpu_vec_isa import valid_vec_isa_list

    # Inductor says nothing when its trial programs fail, and then generates scalar loops.
    if not valid_vec_isa_list():
        raise SystemExit("Inductor cannot vectorise with this C++ compiler; name another in CXX")
    return torch.compile(code)
