"""lockstep.fit with device="cuda". The double shows what the host does, and a GPU also shows the numbers."""

import copy
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf

import lockstep
from gpu.gpus import CAPTURED, Hardware
from harness import execute
from hugging_face import FAMILIES, pad

BATCH = 8
IN_ORDER = dict(
    shuffle=False, global_batch_size=BATCH, lr=0.1, epochs=1, log_steps=1, device="cuda", engine="graph"
)


@pytest.fixture(autouse=True)
def _on_the_gpu_in_a_new_folder(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in gpu.variables().items():
        monkeypatch.setenv(name, value)


def log_of(run):
    return (run.path / "logs/trainer.log").read_text()


def assert_follows_pytorch(gpu, run, model, train, held_out, tolerance):
    """The double computes nothing, so there it is the steps that are counted."""
    losses = [line["loss"] for line in run.history if line["event"] == "train"]
    assert (len(losses), run.metrics["step"]) == (-(-len(train) // BATCH),) * 2
    if not isinstance(gpu, Hardware):
        assert [log.starting("refuse") for log in gpu.logs()] == [[]] * gpu.ranks
        return
    optimizer = torch.optim.SGD(model.float().train().parameters(), IN_ORDER["lr"])
    for step, ours in enumerate(losses):
        optimizer.zero_grad()
        loss = model(**pad(train[step * BATCH : (step + 1) * BATCH])).loss
        loss.backward()
        optimizer.step()
        assert ours == pytest.approx(loss.item(), rel=tolerance)
    assert run.metrics["loss"] == pytest.approx(model(**pad(held_out)).loss.item(), rel=tolerance)


def as_sample(ids):
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids}


def test_a_bfloat16_checkpoint_is_fine_tuned_and_evaluated_on_real_text(gpu, real_data):
    lines = next(real_data.glob("wikitext-2/*valid*")).read_text("utf-8").splitlines()
    texts = [as_sample(list(line.encode()[:200])) for line in lines if line.strip()]
    train, held_out = texts[: 6 * BATCH - 3], texts[-BATCH - 1 :]
    sizes = dict(hidden_size=64, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2)
    tf.Qwen2ForCausalLM(
        tf.Qwen2Config(vocab_size=2051, num_hidden_layers=2, **sizes)
    ).bfloat16().save_pretrained("base")
    model = tf.AutoModelForCausalLM.from_pretrained("base")
    before = copy.deepcopy(model)

    run = lockstep.fit(model, train, held_out, collate_fn=pad, nproc=gpu.ranks, **IN_ORDER)
    assert "stored in bfloat16, and computes in that type" in log_of(run)
    assert_follows_pytorch(gpu, run, before, train, held_out, 2e-2)
    for log in [] if isinstance(gpu, Hardware) else gpu.logs():
        # Attention has no mask, and so is FlashAttention's. It alone takes the keys without copies.
        attentions = {
            name for step in log.steps() for name in re.findall("flash_fwd|fmha_cutlassF", " ".join(step))
        }
        assert attentions == {"flash_fwd"}
        assert log.switches() == {"tf32_cudnn"}


def test_a_batch_of_another_shape_runs_eagerly_between_replays(gpu):
    """Only in the sixth step are some texts shorter, and on two ranks only those of the second."""
    lengths = [12] * (5 * BATCH + 4) + [5] * 4 + [12] * 18 * BATCH
    train = [as_sample(torch.randint(4, 40, [length]).tolist()) for length in lengths]
    model = FAMILIES["llama"].make().float()
    before = copy.deepcopy(model)
    run = lockstep.fit(model, train, train[:BATCH], collate_fn=pad, nproc=gpu.ranks, batch_size=4, **IN_ORDER)
    assert CAPTURED in log_of(run)
    assert_follows_pytorch(gpu, run, before, train, train[:BATCH], 1e-4)
    for log in [] if isinstance(gpu, Hardware) else gpu.logs():
        assert ["replay" in step for step in log.steps()] == [*[False] * 3, True, True, False, *[True] * 18]


ON_THE_GPU = """
import torch, lockstep
from torch import nn

class LastToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(2**16, 64), nn.Linear(64, 2)

    def forward(self, ids, lengths):
        assert not ids.is_cuda, "a trial with lengths out of range would end this process's use of CUDA"
        return self.head(self.embedding(ids)[torch.arange(ids.shape[0]), lengths - 1])

def collate(items):
    ids = nn.utils.rnn.pad_sequence(items, batch_first=True)
    return ids, torch.tensor([len(item) for item in items]), ids[:, 0] % 2

model = LastToken().cuda()
parameters = list(model.parameters())
data, held = [torch.randint(2**16, [length]) for length in range(2, 34)], []
run = lockstep.fit(
    model, data, collate_fn=collate, loss=nn.CrossEntropyLoss(torch.ones(2)), global_batch_size=8,
    epochs=1, nproc=1, engine="graph", device="cuda",
    on_event=lambda _: held.append(torch.cuda.memory_reserved()),
)
assert set(held) == {0}, held
assert all(now is before and now.is_cuda for now, before in zip(model.parameters(), parameters))
assert torch.equal(model.head.weight.cpu(), run.weights()["head.weight"])
lockstep.export(model, tuple(t.cuda() for t in collate(data[:2])[:2]), "model.pt2")
assert model.head.weight.is_cuda
"""


def test_a_model_that_is_already_on_the_gpu_leaves_it_to_the_ranks_and_comes_back(gpu):
    variables = {"PYTHONPATH": ":".join([str(Path(lockstep.__file__).parents[1]), *sys.path])}
    execute(gpu.command([sys.executable, "-c", ON_THE_GPU]), env=variables).expect(0)
