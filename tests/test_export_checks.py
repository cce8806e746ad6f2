"""The checks of an export on long texts, which they cut short to save time and memory."""

import json
import weakref
import zipfile

import pytest
import torch
import torch.nn.functional as F
from plain_loop import IN_ORDER, in_pytorch
from torch import nn

import lockstep
from harness import assert_close


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Counted(nn.Module):
    """Notes how many tokens each real forward pass had, and how many of its layers' results stayed alive."""

    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(9, 9), nn.Linear(9, 9)

    def forward(self, input_ids, labels):
        hidden, results = self.embedding(input_ids), []
        for _ in range(8):
            hidden = self.layer(hidden).tanh()
            results.append(weakref.ref(hidden))
        if not torch.compiler.is_exporting():
            note_pass((input_ids.shape.numel(), sum(result() is not None for result in results)))
        return F.cross_entropy(hidden.flatten(0, 1), labels.flatten())


PASSES = []
note_pass = PASSES.append  # An export refuses a forward that it sees changing a list.


def test_an_export_checks_long_texts_mostly_when_cut_and_keeps_no_activations(capsys):
    def collate(items):
        ids = nn.utils.rnn.pad_sequence(items, batch_first=True, padding_value=-100)
        return {
            "input_ids": ids.clamp(min=0),
            "labels": ids.masked_fill(torch.arange(ids.shape[1]) < 900, -100),
        }

    data = [torch.randint(9, [length]) for length in (2000, 1000, 1500, 1200)]
    lockstep.fit(Counted(), data, collate_fn=collate, engine="graph", **IN_ORDER)
    tokens, alive = zip(*PASSES, strict=True)
    assert sum(tokens) < 16 * 2000
    assert alive.count(8) == 1  # only the check of the gradients needs them all
    assert "exporting and checking the training graph" in capsys.readouterr().out


class AtPosition(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 2)

    def forward(self, ids, positions):
        return self.embedding(ids)[torch.arange(ids.shape[0]), positions]


def test_a_position_beyond_the_cut_of_a_long_text_is_no_error():
    def collate(items):
        ids, positions = zip(*items, strict=True)
        return (
            nn.utils.rnn.pad_sequence(ids, batch_first=True),
            torch.tensor(positions),
            torch.tensor(positions) % 2,
        )

    data = [(torch.randint(9, [100]), 5), (torch.randint(9, [60]), 40)]
    model = AtPosition().double()
    expected = in_pytorch(
        model, data, lambda model, batch: F.cross_entropy(model(*batch[:2]), batch[2]), collate
    )
    lockstep.fit(model, data, collate_fn=collate, loss=nn.CrossEntropyLoss(), **IN_ORDER)
    assert_close(model.state_dict(), expected.state_dict())


def test_a_loss_that_refuses_a_single_row_may_couple_samples():
    def pairs_only(output, target):
        if len(output) == 1:
            raise ValueError("needs a pair")
        return (output - output.mean(0) - target).square().mean()

    batch = torch.randn(4, 3), torch.randn(4, 2)
    lockstep.export(nn.Linear(3, 2), batch[0], "model.pt2", loss=pairs_only, example_target=batch[1])
    with zipfile.ZipFile("model.pt2") as archive:
        extras = next(name for name in archive.namelist() if name.endswith("lockstep/extras.json"))
        assert json.loads(archive.read(extras))["may_couple_samples"]


class Dropping(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.layer, self.way, self.calls = nn.Linear(2, 2), way, 0
        self.listed = [self.layer.bias]
        if way == "hook":
            self.layer.weight.register_hook(torch.neg)

    def forward(self, x, mask):
        self.calls += self.way == "counter"
        output = self.layer(x if self.way == "unread" else x * mask)
        if self.way == "activation" and output.requires_grad:
            output.register_hook(torch.neg)
        return output + self.listed[0] if self.way == "listed" else output


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("hook", "the gradient hook on 'layer.weight'"),
        ("activation", "hook that forward puts on an activation"),
        ("counter", "forward changes 'calls'"),
        ("listed", "'layer.bias' is also read from outside its module"),
        ("unread", "reads its input 'mask'"),
    ],
)
def test_an_export_names_what_it_would_drop(way, words):
    with pytest.raises(lockstep.ExportError, match=words):
        lockstep.export(Dropping(way), (torch.ones(2, 2), torch.ones(2, 2)), "model.pt2")
