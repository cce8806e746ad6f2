"""Calls a model on a batch as fit does, and finds or computes its loss."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from lockstep._collator import Collator, Unstacked
from lockstep._conventions import (
    LOSS_WITHOUT_TARGET,
    NO_TARGET_OR_LOSS,
    TARGET_NAMES,
    Loss,
    cross_entropy_for,
    is_stock_loss,
    keys_taken_by,
    parameters_of,
    refuse_input_as_target,
    refusing_broadcasts,
    scalars_in,
    signature_of,
)
from lockstep._errors import DataError
from lockstep._fields import class_numbers
from lockstep._metrics import LINE_KEYS, RESERVED_KEYS
from lockstep._samples import LABEL_KEYS, tensor_of
from lockstep._transformers import switches
from lockstep._trees import children_of, map_tensors, tensors_in

WHOLE_BATCH_NAMES = ("batch", "sample", "example")  # An only argument of such a name takes a mapping whole.
POSITION_KEYS = ("start_positions", "end_positions")  # These are the labels of question answering.
RESERVED_NAMES = {*RESERVED_KEYS, *LINE_KEYS} - {"loss"}
SHAPE_ONLY = ("Squeeze", "Unsqueeze", "View", "Reshape", "Select", "Alias", "ToCopy")


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any = None
    unread: tuple[str, ...] = ()  # The model and the loss get none of the tensors of these names.
    gets_target: bool = False


class Way(NamedTuple):
    """A Way is one way to call the model. The first batch shows which of several works."""

    offers_target: bool
    converts: bool  # Real numbers become the weights' type, without which PyTorch has raised.


class Result(NamedTuple):
    output: Any
    target: Any
    terms: dict[str, Any]  # These are the loss, if there is one, and any other scalars of the model's.


def is_detector(model: nn.Module) -> bool:
    bases = (base for part in model.modules() for base in type(part).__mro__)
    return any(base.__module__.startswith("torchvision.models.detection") for base in bases)


def is_ratio(value: Any) -> bool:
    """Returns whether the value is (sum, count). A share, such as an accuracy, is no count."""
    if not isinstance(value, tuple | list) or len(value) != 2 or not isinstance(value[0], torch.Tensor):
        return False
    total, count = value
    is_number = (
        count.dim() == 0 and not count.requires_grad
        if isinstance(count, torch.Tensor)
        else isinstance(count, int | float)
    )
    return total.dim() == 0 and is_number and not 0 < count < 1


def is_about_types(error: RuntimeError) -> bool:
    return re.search("dtype|scalar type|Input type", str(error)) is not None


def ends_in_sigmoid(output: torch.Tensor) -> bool:
    node = output.grad_fn
    while node is not None and node.name().startswith(SHAPE_ONLY):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")


class Supervised:
    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None,
        task: str | None = None,
        smoothing: float = 0,
        converts: bool = False,
    ) -> None:
        self.model, self.loss, self.task, self.smoothing = model, loss, task, smoothing
        self.names, self.needed, self.takes_any = parameters_of(model)
        self.parameters = signature_of(model).parameters
        self.keys, self.switches = keys_taken_by(model), switches(model, self.names)
        self.dtype = Collator.of(model, None).dtype
        self.is_detector = is_detector(model)
        self.ways: dict[bool, Way] = {}  # The way that works is kept for training and for evaluation.
        self.gives_probabilities = False
        self.converts = converts
        self.cross_entropy: Callable[..., torch.Tensor] | None = None

    def arguments(self, batch: Any, offers_target: bool) -> Arguments:
        if isinstance(batch, Mapping):
            return self.arguments_by_name(batch, offers_target)
        if isinstance(batch, tuple | list):
            return self.arguments_by_place(tuple(batch), offers_target)
        if self.needed > 1 and all(hasattr(batch, name) for name in self.names[: self.needed]):
            present = {
                name: value for name in self.names if (value := getattr(batch, name, None)) is not None
            }
            return Arguments((), present, getattr(batch, "y", None))
        return Arguments((batch,), {}, getattr(batch, "y", None))  # A batch of graphs has its target as `y`.

    def arguments_by_name(self, batch: Mapping[str, Any], offers_target: bool) -> Arguments:
        label = next((key for key in TARGET_NAMES if key in batch), None)
        target = batch[label] if label else tuple(batch[key] for key in POSITION_KEYS if key in batch) or None
        others = [key for key in batch if key not in LABEL_KEYS]
        kwargs = {key: batch[key] for key in others if self.keys is None or key in self.keys}
        args: tuple[Any, ...] = ()
        if (self.needed == 1 and self.names[0] not in (*batch, *LABEL_KEYS)) or not (kwargs or self.needed):
            inputs = [key for key in others if key != label and key not in self.names]
            if len(inputs) != 1 or (self.names or [""])[0] in WHOLE_BATCH_NAMES:
                return Arguments((batch,), {}, target, gets_target=True)
            args, kwargs, others = (
                (batch[inputs[0]],),
                {k: v for k, v in kwargs.items() if k != inputs[0]},
                [k for k in others if k != inputs[0]],
            )
        if label in LABEL_KEYS and (name := self.name_for_target(len(args), kwargs, offers_target, label)):
            kwargs[name] = target
        if missing := [name for name in self.names[len(args) : self.needed] if name not in kwargs]:
            raise DataError(f"the model takes '{missing[0]}', but a sample has the keys {', '.join(batch)}")
        unread = tuple(
            key
            for key in others
            if key not in kwargs and key != label and isinstance(batch[key], torch.Tensor)
        )
        gets_target = any(value is target or key in POSITION_KEYS for key, value in kwargs.items())
        return Arguments(args, self.switches | kwargs, target, unread, gets_target)

    def name_for_target(
        self, given: int, kwargs: Mapping[str, Any], offers_target: bool, key: str = "labels"
    ) -> str | None:
        """Returns the argument that takes the target. One that forward requires gets it in any case."""
        free = [name for name in self.names[given:] if name not in kwargs and name in TARGET_NAMES]
        name = key if key in free else next(iter(free), key if self.takes_any else None)
        return name if offers_target or name in self.names[: self.needed] else None

    def arguments_by_place(self, parts: tuple[Any, ...], offers_target: bool) -> Arguments:
        if len(parts) <= max(1, self.needed):
            return Arguments(
                parts, dict(self.switches), parts[-1] if len(parts) > 1 else None, gets_target=True
            )
        inputs, target = parts[:-1], parts[-1]
        if offers_target and self.loss is None and self.needed == 1 and self.names[0] in WHOLE_BATCH_NAMES:
            return Arguments((parts,), {}, target, gets_target=True)
        name = self.name_for_target(len(inputs), {}, offers_target)
        is_free = offers_target and name not in self.names and self.loss is None
        following = self.names[len(inputs) :][:1]
        if is_free and following and self.parameters[following[0]].default is None:
            name = following[0]
        elif is_free and not self.names and self.takes_any:  # A wrapper hands all its arguments on.
            return Arguments(parts, {}, target, gets_target=True)
        return Arguments(
            inputs, self.switches | ({name: target} if name else {}), target, gets_target=bool(name)
        )

    def run(self, batch: Any, way: Way) -> tuple[Any, Arguments]:
        if way.converts:
            batch = map_tensors(
                lambda tensor: tensor.to(self.dtype) if tensor.is_floating_point() else tensor, batch
            )
        arguments = self.arguments(batch, way.offers_target)
        try:
            return self.model(*arguments.args, **arguments.kwargs), arguments
        except Exception:
            named = {f"item[{place}]": value for place, value in enumerate(arguments.args)} | arguments.kwargs
            for name, value in named.items():
                if isinstance(value, Unstacked):
                    tensor_of(value, name)  # This says why the values make no tensor.
            raise

    def __call__(self, batch: Any) -> Result:
        """The way must have been chosen for the model's present mode."""
        output, arguments = self.run(batch, self.ways[self.model.training])
        return Result(output, arguments.target, self.terms(output, arguments.target))

    def predict(self, batch: Any) -> Any:
        """Returns the output. Forward gets the target only if it requires that."""
        if self.model.training not in self.ways:
            if isinstance(batch, tuple | list) and len(batch) > max(1, self.needed):
                refuse_input_as_target(self.model, len(batch) - 1, batch[-1])
            try:
                output = self.run(map_tensors(torch.clone, batch), way := Way(False, self.converts))[0]
            except RuntimeError as error:
                if not is_about_types(error):
                    raise
                output = self.run(batch, way := Way(False, True))[0]
            self.ways[self.model.training] = way
            return output
        return self.run(batch, self.ways[self.model.training])[0]

    def choose_way(self, batch: Any, undo: Callable[[], None], warn: Callable[[str], None]) -> Result:
        """Calls the model in the first way that works, and keeps that. `undo` takes back what a failed call
        did."""
        has_other_types = any(t.is_floating_point() and t.dtype != self.dtype for t in tensors_in(batch))
        try:
            way, result, arguments = self.try_target(batch, self.converts, undo)
        except RuntimeError as error:
            if not has_other_types or not is_about_types(error):
                raise
            undo()
            way, result, arguments = self.try_target(batch, True, undo)
        self.ways[self.model.training] = way
        ignores_target = (
            self.loss is None and "loss" in self.own_terms(result.output) and not arguments.gets_target
        )
        unread = [*arguments.unread, *["the target"] * (ignores_target and arguments.target is not None)]
        if unread and self.model.training:
            warn(
                f"nothing reads {', '.join(unread)} of a batch, since forward takes ({', '.join(self.names)})"
            )
        return result

    def try_target(
        self, batch: Any, converts: bool, undo: Callable[[], None]
    ) -> tuple[Way, Result, Arguments]:
        """Forward gets the target if it can take it. An argument that is not named as one keeps it only if
        the model then returns its own loss, and none keeps it if `loss` can't take the output then."""

        def attempt(way: Way) -> tuple[Way, Result, Arguments]:
            with refusing_broadcasts():
                output, arguments = self.run(map_tensors(torch.clone, batch), way)
                return way, Result(output, arguments.target, self.terms(output, arguments.target)), arguments

        offered, plain = self.arguments(batch, True), self.arguments(batch, False)
        is_named = any(name in self.names and name in TARGET_NAMES for name in offered.kwargs)
        if offered.gets_target == plain.gets_target or (is_named and self.loss is None):
            return attempt(Way(True, converts))
        with contextlib.suppress(Exception):
            found = attempt(Way(True, converts))
            is_lone_loss = isinstance(found[1].output, torch.Tensor) and found[1].output.dim() == 0
            if (is_named or scalars_in(found[1].output)) and not (self.loss is not None and is_lone_loss):
                return found
        undo()
        return attempt(Way(False, converts))

    def own_terms(self, output: Any) -> dict[str, Any]:
        """Returns the scalars that the model has returned under names, and its own loss as "loss"."""
        children = children_of(output) or {}
        named = {
            name: value
            for name, value in children.items()
            if isinstance(name, str)
            and (is_ratio(value) or (isinstance(value, torch.Tensor) and value.dim() == 0))
        }
        if isinstance(children.get("loss"), torch.Tensor):
            return named | {"loss": children["loss"]}
        if is_ratio(output):
            return {"loss": output}
        scalars = scalars_in(output)
        if "loss" in named or not scalars:
            return named
        if len(scalars) == 1:
            return named | {"loss": scalars[0]}
        if self.is_detector and named:
            return named | {"loss": sum(named.values())}
        if self.loss is not None:
            return named
        listed = f" ({', '.join(named)})" if named else ""
        raise DataError(
            f"the model returns {len(scalars)} scalars{listed}, and none is named "
            "'loss'; pass loss=, a function from the output and the target to the one to train on"
        )

    def terms(self, output: Any, target: Any) -> dict[str, Any]:
        terms = self.own_terms(output)
        if self.smoothing and (self.loss is not None or "loss" in terms):
            raise DataError("label_smoothing has no effect on a loss of your own; smooth the labels in that")
        if self.loss is not None:
            terms["loss"] = self.users_loss(output, target)
        elif "loss" not in terms and (
            self.model.training or (isinstance(target, torch.Tensor) and not self.is_detector)
        ):
            terms["loss"] = self.default_loss(next(tensors_in(output)), target)
        return {f"{name}_output" if name in RESERVED_NAMES else name: value for name, value in terms.items()}

    def users_loss(self, output: Any, target: Any) -> Any:
        assert self.loss is not None
        if target is None and not scalars_in(output):
            raise DataError(LOSS_WITHOUT_TARGET)
        if is_stock_loss(self.loss) and isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor):
            # PyTorch's losses would raise for a float64 target, but only in backward.
            target = target.to(self.dtype) if target.dtype == torch.float64 else target
        return self.loss(output, target)

    def default_loss(self, prediction: torch.Tensor, target: Any) -> torch.Tensor:
        if not isinstance(target, torch.Tensor):
            raise DataError(NO_TARGET_OR_LOSS)
        smoothing = self.smoothing * self.model.training
        if self.task == "regression":
            return F.mse_loss(prediction, target.reshape(prediction.shape).to(prediction.dtype))
        if self.is_binary(prediction, target):
            self.gives_probabilities |= ends_in_sigmoid(prediction)
            wide = prediction.to(torch.promote_types(prediction.dtype, torch.float32))
            wanted = target.reshape(wide.shape).to(wide.dtype) * (1 - smoothing) + smoothing / 2
            with torch.autocast(wide.device.type, enabled=False):
                return (
                    F.binary_cross_entropy if self.gives_probabilities else F.binary_cross_entropy_with_logits
                )(wide, wanted)
        if prediction.dim() == 2 and target.numel() == len(target):
            target = class_numbers(target, range(len(target)), prediction.shape[1], ignores=True)
        if self.cross_entropy is None:
            self.cross_entropy = cross_entropy_for(prediction, target)
        return self.cross_entropy(prediction, target, smoothing)

    def is_binary(self, prediction: torch.Tensor, target: torch.Tensor) -> bool:
        return self.task != "regression" and prediction.numel() == target.numel() == len(target)
