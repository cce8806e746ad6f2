"""Gives the user's code collectives over the engine's communicator, where the watchdog sees them."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from lockstep._errors import TrainingError
from lockstep._rank.process import Process
from lockstep._trees import flat_bytes

BACKEND = "lockstep"
GATHER, GATHER_BACKWARD = "lockstep.all_gather()", "the backward of lockstep.all_gather()"
SUMMED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)

Form = tuple[tuple[int, ...], torch.dtype, bool]  # A form is a shape, a type, and whether it is on the CPU.


def form_of(tensor: torch.Tensor) -> Form:
    return tuple(tensor.shape), tensor.dtype, tensor.is_cpu


def zeros_of(process: Process, form: Form) -> torch.Tensor:
    return torch.zeros(form[0], dtype=form[1], device="cpu" if form[2] else process.device)


def stacked(process: Process, tensor: torch.Tensor) -> torch.Tensor:
    """Returns every rank's tensor of one shape, as [ranks, ...]."""
    whole = tensor.new_empty(process.size, *tensor.shape)
    whole[process.rank] = tensor.detach()
    process.engine.all_gather(flat_bytes(whole))
    return whole


def gather_rows(process: Process, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Returns all ranks' rows, and the number of those that come before this rank's."""
    forms = process.meet_in_collective(GATHER, form_of(tensor))
    if len({(shape[1:], *rest) for shape, *rest in forms}) > 1:
        shapes = ", ".join(f"{list(shape)} of {dtype}" for shape, dtype, _ in forms)
        raise TrainingError(
            f"all_gather needs tensors that differ only in their rows, but the ranks have {shapes}"
        )
    rows = [shape[0] for shape, *_ in forms]
    padded = torch.cat([tensor.detach(), tensor.new_zeros(max(rows) - len(tensor), *tensor.shape[1:])])
    parts = [part[:count] for part, count in zip(stacked(process, padded), rows, strict=True)]
    return torch.cat(parts), sum(rows[: process.rank])


def sum_gradients(process: Process, gradient: torch.Tensor) -> torch.Tensor:
    process.meet_in_collective(GATHER_BACKWARD, form_of(gradient))
    total = gradient.clone(memory_format=torch.contiguous_format)
    process.engine.all_reduce(torch.view_as_real(total) if total.is_complex() else total)
    return total


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, process: Process) -> torch.Tensor:
        whole, first = gather_rows(process, tensor)
        context.process, context.rows = process, slice(first, first + len(tensor))
        return whole

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return sum_gradients(context.process, gradient)[context.rows], None


def all_gather(tensor: torch.Tensor) -> torch.Tensor:
    """Returns every rank's rows of `tensor`, in the ranks' order. Gradients go back to where each row came
    from.

    The ranks may have different numbers of rows, and a scalar counts as one. Outside a job, there is one
    rank.
    """
    rows, process = torch.atleast_1d(tensor), Process.current
    return rows if process is None or process.size == 1 else AllGather.apply(rows, process)


def reduced(parts: torch.Tensor, options: Any) -> torch.Tensor:
    kinds = dist.ReduceOp
    operations = {
        kinds.SUM: torch.add, kinds.AVG: torch.add, kinds.PRODUCT: torch.mul, kinds.MIN: torch.minimum,
        kinds.MAX: torch.maximum, kinds.BAND: torch.bitwise_and, kinds.BOR: torch.bitwise_or,
        kinds.BXOR: torch.bitwise_xor,
    }  # fmt: skip
    result = functools.reduce(operations[options.reduceOp.op], parts)
    return result / len(parts) if options.reduceOp == kinds.AVG else result


def done(outputs: Sequence[torch.Tensor] = (), values: Any = ()) -> Any:
    """Fills the outputs, and returns a Work that has finished."""
    for output, value in zip(outputs, values, strict=True):
        output.detach().copy_(value.view_as(output))
    future = torch.futures.Future()
    future.set_result(list(outputs))
    return _create_work_from_future(future)


class Group(dist.ProcessGroup):
    """This is torch.distributed's group of all ranks. Each call ends before it returns."""

    def __init__(self, process: Process) -> None:
        super().__init__(process.rank, process.size)
        self.process = process

    def getBackendName(self) -> str:
        return BACKEND

    def meet(self, name: str, tensor: torch.Tensor) -> None:
        self.process.meet_in_collective(f"torch.distributed.{name}() of {list(tensor.shape)} {tensor.dtype}")

    def from_all(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        self.meet(name, tensor)
        return stacked(self.process, tensor)

    def barrier(self, opts: Any = None) -> Any:
        self.process.meet_in_collective("torch.distributed.barrier()")
        return done()

    def allreduce(self, tensors: list[torch.Tensor], opts: Any) -> Any:
        (tensor,) = tensors
        if opts.reduceOp != dist.ReduceOp.SUM or tensor.dtype not in SUMMED_TYPES:
            return done(tensors, [reduced(self.from_all("all_reduce", tensor), opts)])
        self.meet("all_reduce", tensor)
        self.process.engine.all_reduce(total := tensor.detach().contiguous())
        return done(tensors, [total])

    def reduce(self, tensors: list[torch.Tensor], opts: Any) -> Any:
        total = reduced(self.from_all("reduce", tensors[0]), opts)
        return done(tensors, [total]) if self.rank() == opts.rootRank else done()

    def broadcast(self, tensors: list[torch.Tensor], opts: Any) -> Any:
        self.meet("broadcast", tensors[0])
        values = tensors[0].detach().contiguous()
        self.process.engine.broadcast(flat_bytes(values), opts.rootRank)
        return done(tensors, [values])

    def allgather(
        self, outputs: list[list[torch.Tensor]], tensors: list[torch.Tensor], opts: Any = None
    ) -> Any:
        return done(outputs[0], self.from_all("all_gather", tensors[0]))

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> Any:
        return done([output], [self.from_all("all_gather_into_tensor", tensor)])

    def gather(self, outputs: list[list[torch.Tensor]], tensors: list[torch.Tensor], opts: Any) -> Any:
        parts = self.from_all("gather", tensors[0])
        return done(outputs[0], parts) if self.rank() == opts.rootRank else done()

    def scatter(self, outputs: list[torch.Tensor], parts: list[list[torch.Tensor]], opts: Any) -> Any:
        whole = torch.stack(parts[0] if self.rank() == opts.rootRank else outputs * self.size())
        self.broadcast([whole], opts)
        return done(outputs, [whole[self.rank()]])

    def reduce_scatter(self, outputs: list[torch.Tensor], parts: list[list[torch.Tensor]], opts: Any) -> Any:
        return self.reduce_scatter_single(outputs[0], torch.stack(parts[0]), opts)

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any) -> Any:
        total = reduced(self.from_all("reduce_scatter", tensor), opts)
        return done([output], [total.reshape(self.size(), -1)[self.rank()]])

    def alltoall(self, outputs: list[torch.Tensor], parts: list[torch.Tensor], opts: Any = None) -> Any:
        return done(outputs, self.from_all("all_to_all", torch.stack(parts))[:, self.rank()])

    def send(self, *_: Any) -> Any:
        raise NotImplementedError("Lockstep's ranks have collectives, but no send() or recv()")

    recv = recv_anysource = send
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # PyTorch 2.11's names


def offer_collectives(process: Process) -> None:
    """Makes torch.distributed's default group that of the job, unless the script has made one."""

    def make_group(store: Any, rank: int, size: int, timeout: Any) -> Group:
        if size != process.size:
            raise NotImplementedError("Lockstep's ranks make only groups of all ranks")
        return Group(process)

    process.stand_ins = {
        GATHER: lambda form: gather_rows(process, zeros_of(process, form)[:0]),
        GATHER_BACKWARD: lambda form: sum_gradients(process, zeros_of(process, form)),
    }
    if dist.is_initialized():
        return
    if BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(BACKEND, make_group, devices=["cpu", "cuda"])
    hook = sys.excepthook  # init_process_group() would put a hook of its own around the engine's.
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=process.rank, world_size=process.size)
    sys.excepthook = hook


@contextlib.contextmanager
def as_one_process() -> Iterator[None]:
    """Hides torch.distributed from a model that would otherwise change what it computes."""
    world, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = world
