"""Compiles one block into a library for forward and one for backward."""

from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from lockstep._inductor.guards import guards_of
from lockstep._inductor.partition import inputs_of, partitioned
from lockstep._inductor.replay import Json, as_function, decoded

AUTOCAST = {"Half": torch.float16, "BFloat16": torch.bfloat16}


class Arguments:
    """Makes fake tensors in the forms that the trainer will pass. A size of -1 takes the next hint."""

    def __init__(self, forms: list[Json], hints: list[int], device: torch.device) -> None:
        self.forms, self.hints, self.device = forms, iter(hints), device
        self.shapes = ShapeEnv(
            duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.mode = FakeTensorMode(shape_env=self.shapes, allow_non_fake_inputs=True)
        self.symbols: list[sympy.Symbol] = []
        self.tensors = [self.fake(number, form) for number, form in enumerate(forms) if "sizes" in form]

    def fake(self, number: int, form: Json) -> torch.Tensor:
        sizes = [size if size >= 0 else next(self.hints) for size in form["sizes"]]
        real = torch.ops.aten.empty_permuted(sizes, form["order"], dtype=form["type"], device=self.device)
        kinds = [DimDynamic.STATIC if size >= 0 else DimDynamic.DYNAMIC for size in form["sizes"]]
        fake = self.mode.from_tensor(
            real.requires_grad_(form["requires_grad"]),
            source=LocalSource(f"argument{number}"),
            symbolic_context=StatelessSymbolicContext(kinds),
        )
        self.symbols += [size.node.expr for size in fake.shape if isinstance(size, torch.SymInt)]
        return fake

    def as_inputs(self, tensors: tuple[torch.Tensor, ...]) -> list[object]:
        """Returns the block's inputs. Forms hold the constants, and a varying size is a tensor's length."""
        rest = iter(tensors)
        inputs: list[object] = []
        for form in self.forms:
            if "constant" in form:
                inputs.append(decoded(form["constant"], {}, self.device))
            else:
                inputs.append(next(rest).size(0) if form["is_size"] else next(rest))
        return inputs


def compile_graph(module: fx.GraphModule, folder: Path) -> None:
    examples = tuple(node.meta["val"].detach() for node in inputs_of(module))
    with torch.no_grad():
        torch._inductor.aot_compile(
            module, examples, options={"aot_inductor.output_path": f"{folder}/model.so"}
        )
    for operators in folder.glob("*.wrapper.json"):  # LibTorch runs these operators, which lack a C API.
        operators.rename(folder / "model.json")
    for pattern in ("*.cpp", "*.o", "*_metadata.json"):
        for leftover in folder.glob(pattern):
            leftover.unlink()


def settings_for(request: Json, device: torch.device) -> dict[str, Any]:
    return {
        "compile_threads": 1,  # The trainer starts several processes instead.
        "cpp.threads": request["threads"],
        # A CPU draws faster with LibTorch's generator than with Inductor's.
        "fallback_random": device.type == "cpu",
        "aot_inductor.compile_wrapper_opt_level": "O0",  # The wrapper only calls the kernels.
        "deterministic": request["deterministic"],
        # These two options would give backward other strides than the saved tensors have.
        "comprehensive_padding": False,
        "layout_optimization": False,
    }


def build(request: Json, hints: list[int], device: torch.device, folder: Path) -> Json:
    """Compiles the block into `folder`, and returns the manifest, which says how to call the libraries."""
    # A CPU's threads would otherwise add up an index's gradient atomically, in no fixed order.
    torch.use_deterministic_algorithms(request["deterministic"] or device.type == "cpu", warn_only=True)
    torch.backends.cuda.enable_cudnn_sdp(request["cudnn_attention"])
    torch.utils.deterministic.fill_uninitialized_memory = False
    arguments = Arguments(request["arguments"], hints, device)
    # PyTorch 2.11 declares the log-sum-exp of a CPU's flash attention as float32, even where it is float64.
    has_doubles = any(tensor.dtype == torch.float64 for tensor in arguments.tensors)
    torch.backends.cuda.enable_flash_sdp(torch.__version__ >= "2.13" or not has_doubles)
    block = as_function(request["block"], device, AUTOCAST.get(request["autocast"]))
    with torch._inductor.config.patch(settings_for(request, device)):
        with arguments.mode:
            partition = partitioned(lambda *tensors: block(*arguments.as_inputs(tensors)), arguments.tensors)
        compile_graph(partition.forward, folder / "forward")
        if partition.backward is not None:
            compile_graph(partition.backward, folder / "backward")
    return {
        "saved": partition.saved,
        "tangents": partition.tangents,
        "gradients": partition.gradients,
        "guards": guards_of(arguments.shapes, arguments.symbols),
    }
