"""When a decoder trains without its attention mask, and that it then learns the same."""

import copy
import dataclasses
import json
import zipfile
from pathlib import Path

import pytest
import torch

import lockstep
from harness import assert_close
from hugging_face import FAMILIES, pad

BATCH = 6
IN_ORDER = dict(
    shuffle=False, global_batch_size=BATCH, lr=0.1, epochs=1, device="cpu", nproc=1, engine="graph"
)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def collate(items):
    """Pads as the first item says."""
    batch = pad([{key: item[key] for key in ("input_ids", "attention_mask", "labels")} for item in items])
    if items[0]["padding"] == "left":
        shifts = (batch["attention_mask"] == 0).sum(1).tolist()
        return {key: torch.stack(list(map(torch.roll, rows, shifts))) for key, rows in batch.items()}
    return batch | {"labels": batch["input_ids"]} if items[0]["padding"] == "labelled" else batch


def three_batches(name):
    return [
        sample | {"padding": padding}
        for padding in ("right", "left", "labelled")
        for sample in FAMILIES[name].samples(BATCH)
    ]


@pytest.mark.filterwarnings("ignore:a sample's loss depends")
@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=pytest.mark.large) for name in ("gpt2", "gemma", "bert"))]
)
def test_a_batch_loses_its_mask_only_where_that_changes_nothing(name, with_test_trainer):
    model, data = FAMILIES[name].make(), three_batches(name)
    expected = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for first in range(0, len(data), BATCH):
        optimizer.zero_grad()
        expected(**collate(data[first : first + BATCH])).loss.backward()
        optimizer.step()
    with_test_trainer(TEST_REPLAY=-1)  # as a GPU, it drops masks in any precision
    lockstep.fit(model, data, collate_fn=collate, group_by_length=False, **IN_ORDER)
    assert_close(model.state_dict(), expected.state_dict(), FAMILIES[name].tolerance)


@pytest.mark.filterwarnings("ignore:a sample's loss depends")
def test_attention_is_causal_for_right_padding_and_masked_for_any_other(with_test_trainer):
    model, data = FAMILIES["llama"].make().float(), three_batches("llama")
    settings = IN_ORDER | dict(mixed_precision_dtype="bfloat16", group_by_length=False, model_dir="run")
    with_test_trainer(TEST_OPERATORS=Path.cwd())
    ours = lockstep.fit(copy.deepcopy(model), data, collate_fn=collate, **settings).weights()
    # The last arguments: the mask, dropout, is_causal, the scale, grouped queries.
    switches = [
        {
            line.split()[-3]
            for line in Path(f"0-{step}.txt").read_text().splitlines()
            if line.startswith("aten::scaled_dot_product_attention ")
        }
        for step in range(3)
    ]
    assert switches == [{"True"}, {"False"}, {"False"}]
    Path("run").rename("done")
    plain = lockstep.fit(
        copy.deepcopy(model), data, collate_fn=collate, own_kernels=False, **settings
    ).weights()
    update, gap = (
        sum((plain[name] - other[name]).square().sum() for name in plain)
        for other in (model.state_dict(), ours)
    )
    assert gap.sqrt() < 0.02 * update.sqrt()


class Pooling(torch.nn.Module):
    """Adds a head that starts at zero, and reads the padding's states too."""

    def __init__(self):
        super().__init__()
        self.decoder, self.head = FAMILIES["llama"].make(), torch.nn.Parameter(torch.zeros(40).double())

    def forward(self, input_ids, attention_mask, labels):
        result = self.decoder(input_ids, attention_mask, labels=labels, use_cache=False)
        return result.loss + (result.logits @ self.head).mean()


def balanced_mixtral():
    """Its balancing loss, which leaves out the padding, is too small to show in a trial."""
    family = FAMILIES["mixtral"]
    return dataclasses.replace(
        family, config=family.config | dict(output_router_logits=True, router_aux_loss_coef=1e-9)
    ).make()


@pytest.mark.filterwarnings("ignore:a sample's loss depends", "ignore:.*is in evaluation mode")
@pytest.mark.parametrize("make", [Pooling, balanced_mixtral])
def test_a_loss_that_may_come_to_depend_on_the_padding_keeps_its_mask(make):
    model = make()
    constants = {} if make is Pooling else {"use_cache": False}
    lockstep.export(model, pad(FAMILIES["llama"].samples(2)) | constants, "model.pt2")
    with zipfile.ZipFile("model.pt2") as archive:
        assert not json.loads(archive.read("model/lockstep/extras.json"))["ignores_right_padding"]
