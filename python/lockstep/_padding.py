"""Decides whether a model may train without its attention_mask, on texts that are padded on the right."""

import contextlib
from collections.abc import Sequence

import torch
from torch.export import ExportedProgram

from lockstep._loss_checks import without_noise
from lockstep._samples import IGNORED
from lockstep._shapes import Examples
from lockstep._trainable import Trainable, leaving_no_trace, with_rows
from lockstep._transformers import is_causal_library_model

MASK_ARGUMENT = 3  # the position of attn_mask in scaled_dot_product_attention
TOLERANCE = 1e-6


def ignores_right_padding(module: Trainable, program: ExportedProgram, examples: Examples) -> bool:
    """Returns whether the loss stays the same under a mask of ones, if the padding has no labels.

    A trial on the first weights can't see a head that starts at zero, or a term as small as a balancing loss.
    So the model must also be one of Transformers' own, whose graph gives the mask to nothing but attention.
    """
    if module.lockstep_loss is not None or "attention_mask" not in module.input_names[:-1]:
        return False
    place = module.input_names.index("attention_mask")
    return (
        is_causal_library_model(module.model)
        and only_attention_reads(program, place)
        and passes_trial(module, examples, place)
    )


def only_attention_reads(program: ExportedProgram, place: int) -> bool:
    """Returns whether the values of input `place` reach the outputs only as attention's mask."""
    name = program.graph_signature.user_inputs[place]
    reached: set[torch.fx.Node] = set()
    for node in program.graph.nodes:
        read = node.all_input_nodes
        if node.target is torch.ops.aten.scaled_dot_product_attention.default:
            read = node.args[:MASK_ARGUMENT]
        elif node.target is torch.ops.aten.sym_size.int:
            read = []
        if node.name == name or not reached.isdisjoint(read):
            # A write in place would carry the values on through a tensor that is not this node's result.
            if node.op == "output" or getattr(getattr(node.target, "_schema", None), "is_mutable", False):
                return False
            reached.add(node)
    return True


def passes_trial(module: Trainable, examples: Examples, place: int) -> bool:
    """Returns whether the loss ignores the mask and the padding, on one text whose second half is padding."""
    batch = list(with_rows(examples.short or examples.batch, 1))
    mask, labels = batch[place], batch[-1]
    if mask.dim() != 2 or labels.shape != mask.shape or labels.dtype != torch.int64 or labels.is_cuda:
        return False
    is_text = torch.arange(mask.shape[1])[None] < (mask.shape[1] + 1) // 2
    batch[-1] = labels.clamp(min=0).masked_fill(~is_text, IGNORED)

    def loss_with(given: torch.Tensor, inputs: Sequence[torch.Tensor] = batch) -> torch.Tensor:
        with leaving_no_trace(module):
            return module(*inputs[:place], given, *inputs[place + 1 :])[0]

    # The same kernels run on other ids behind the text, so a model that can't see those gives the same bits.
    ones = mask.new_ones(()).expand_as(mask)
    others = [torch.where(is_text, t, t[:, :1]) if t.shape == mask.shape else t for t in batch[:-1]]
    with contextlib.suppress(Exception), without_noise(module, training=True):
        unmasked = loss_with(ones)
        return (
            not all(map(torch.equal, others, batch))
            and torch.equal(unmasked, loss_with(ones, [*others, batch[-1]]))
            and torch.allclose(unmasked, loss_with(is_text.to(mask.dtype)), rtol=TOLERANCE, atol=0)
        )
    return False
