"""Evaluation and prediction take no more memory than they must, and a failed evaluation loses no training."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lockstep
from harness import Run, assert_close, to_pixels

IDS, LENGTH, BATCH = 2**14, 128, 16  # so a batch's logits take 128 MiB
SETTINGS = dict(
    global_batch_size=BATCH, epochs=1, lr=0.1, device="cpu", nproc=1, memory_limit_mb=100, engine="graph"
)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Bigrams(nn.Module):
    """Its head is its embedding, so it predicts most ids from themselves."""

    def __init__(self, **loss_settings):
        super().__init__()
        self.embedding, self.loss_settings = nn.Embedding(IDS, 16), loss_settings

    def forward(self, input_ids, labels):
        logits = F.linear(self.embedding(input_ids), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **self.loss_settings), logits


def texts(ignored=-100):
    ids = torch.randint(IDS, [BATCH, LENGTH])
    return [{"input_ids": row, "labels": row.masked_fill(torch.rand(LENGTH) < 0.2, ignored)} for row in ids]


@pytest.mark.parametrize(
    "loss_settings", [{}, dict(label_smoothing=0.1, ignore_index=0)], ids=["plain", "smoothed"]
)
def test_a_language_model_is_evaluated_without_its_whole_logits(loss_settings):
    ignored = loss_settings.get("ignore_index", -100)
    model, data = Bigrams(**loss_settings), texts(ignored)
    run = lockstep.fit(model, data, data, **SETTINGS)
    batch = torch.utils.data.default_collate(data)
    loss, logits = model(**batch)
    counted = batch["labels"] != ignored
    logits, labels = logits[counted], batch["labels"][counted]
    assert run.metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert run.metrics["perplexity"] == pytest.approx(
        math.exp(F.cross_entropy(logits, labels).item()), rel=1e-4
    )
    assert 10 < run.metrics["accuracy"] < 90
    assert run.metrics["accuracy"] == pytest.approx(100 * (logits.argmax(1) == labels).double().mean().item())


def test_so_is_a_built_in_one():
    flags = dict(
        experiment="transformer", fake_data=True, generated_samples=BATCH, generated_eval_samples=BATCH,
        vocab_size=IDS, sequence_length=LENGTH, width=8, dropout=0, **SETTINGS | dict(nproc=None),
    )  # fmt: skip
    (chunked,) = Run(Path("chunked"), **flags).train().lines("eval")
    (whole,) = (
        Run(Path("whole"), **flags | dict(own_kernels=False, memory_limit_mb=None)).train().lines("eval")
    )
    assert (chunked["loss"], chunked["accuracy"]) == pytest.approx(
        (whole["loss"], whole["accuracy"]), rel=1e-5
    )


def test_an_evaluation_that_runs_out_of_memory_keeps_the_training_and_a_smaller_batch_ends_it():
    model, data = Bigrams(), texts()
    expected = lockstep.fit(copy.deepcopy(model), data, **SETTINGS | dict(epochs=2)).weights()

    def fit(**settings):
        return lockstep.fit(
            model,
            data,
            data,
            metrics=lambda outputs, _: {"rows": len(outputs)},
            model_dir="run",
            **SETTINGS | settings,
        )

    with pytest.raises(lockstep.TrainingError, match=r"out of memory.*--eval_batch_size"):
        fit()  # The trial of the metrics shows it before training, but a resume makes none.
    fit(eval_batch_size=1, memory_limit_mb=400)
    with pytest.raises(lockstep.TrainingError, match=r"out of memory.*--eval_batch_size"):
        fit(epochs=2)
    assert Path("run/checkpoints/step-00000002").exists()
    run = fit(epochs=2, eval_batch_size=1, memory_limit_mb=400)
    assert "resuming from step 2" in (run.path / "logs/trainer.log").read_text()
    assert run.metrics["rows"] == BATCH
    assert_close(run.weights(), expected, 0)


@pytest.mark.parametrize(
    ("flags", "rows"), [({}, 8), (dict(accumulation_steps=2), 4), (dict(eval_batch_size=20), 20)]
)
def test_an_evaluation_takes_as_many_samples_at_once_as_training(flags, rows, new_run):
    run = new_run(train_steps=1, **flags)
    # each image has its number in its last pixel
    numbers = to_pixels(run.record(2)("eval-inputs", 0, 36)[:, -1])
    assert numbers[: rows + 1].tolist() == [*range(rows), 2 * rows]


def test_predict_holds_16_bit_weights_as_they_are_and_no_gradients():
    import transformers as tf

    config = tf.LlamaConfig(
        vocab_size=2**16,
        hidden_size=128,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
    )
    model = tf.LlamaForSequenceClassification(config).bfloat16().eval()  # 16 MiB
    ids = torch.randint(1, 2**16, [5, 6])
    settings = dict(
        device="cpu",
        nproc=1,
        memory_limit_mb=24,
        mixed_precision_dtype="none",
        model_dir="run",
        engine="graph",
    )
    outputs = lockstep.predict(model, [{"input_ids": row} for row in ids], **settings)
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(outputs, model.float()(ids).logits)
    (archive,) = Path("run").rglob("*.pt2")
    assert archive.stat().st_size < 18 * 2**20
