"""Hugging Face's models, unwrapped and on samples of uneven length, beside plain PyTorch."""

import copy
import json
import math
import warnings
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn

import lockstep
import zoo
from harness import DEVICE, Run, assert_close
from hugging_face import FAMILIES, pad, text

BATCH, RATE = 7, 0.1
IN_ORDER = dict(
    shuffle=False, global_batch_size=BATCH, lr=RATE, epochs=1, log_steps=1, device=DEVICE, engine="graph"
)
USUAL = ("gpt2", "mixtral", "t5")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def own_loss(model, samples):
    return model(**pad(samples)).loss


def in_pytorch(model, data, loss_of=own_loss):
    model, losses = copy.deepcopy(model).train(), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for first in range(0, len(data), BATCH):
        optimizer.zero_grad()
        loss = loss_of(model, data[first : first + BATCH])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model.eval(), losses


def losses_of(run):
    return [line["loss"] for line in run.history if line["event"] == "train"]


def on_1_and_3_ranks(model, data, test=None, **settings):
    """The second call finds the first one's export."""
    for ranks in (1, 3):
        trained = copy.deepcopy(model)
        run = lockstep.fit(
            trained, data, test, collate_fn=pad, nproc=ranks, model_dir="run", **IN_ORDER | settings
        )
        yield ranks, trained, run
        Path("run").rename(f"run-{ranks}")
        Path("run").mkdir()
        Path(f"run-{ranks}/fit").rename("run/fit")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in USUAL else pytest.mark.large)
        for name in FAMILIES
        if name != "clip"
    ],
)
def test_a_family_trains_as_in_pytorch(name):
    family = FAMILIES[name]
    model, data, test = family.make(), family.samples(3 * BATCH - 2), family.samples(8)
    rate = 1e-3 if name == "wav2vec2" else 1  # its loss is a sum
    expected, losses = in_pytorch(model, data, lambda model, samples: rate * own_loss(model, samples))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*the rank count")
        for _, trained, run in on_1_and_3_ranks(model, data, test, batch_size=3, lr=RATE * rate):
            assert_close(trained.state_dict(), expected.state_dict(), family.tolerance)
            assert [rate * loss for loss in losses_of(run)] == pytest.approx(
                losses, abs=family.tolerance, rel=family.tolerance
            )
            whole = own_loss(expected, test).item() / (len(test) if name == "wav2vec2" else 1)
            assert run.metrics["loss"] == pytest.approx(whole, rel=family.tolerance)
            assert not trained.training


@pytest.mark.large
def test_clip_contrasts_within_each_micro_batch_and_says_so():
    model, data = FAMILIES["clip"].make(), FAMILIES["clip"].samples(2 * BATCH)

    def by_slices(ranks):
        def loss_of(model, samples):
            slices = [[samples[row] for row in rows] for rows in torch.arange(BATCH).tensor_split(ranks)]
            return sum(model(**pad(part), return_loss=True).loss * len(part) / BATCH for part in slices)

        return loss_of

    with pytest.warns(UserWarning, match="depends on the other samples"):
        results = list(on_1_and_3_ranks(model, data))
    for ranks, trained, _ in results:
        assert_close(trained.state_dict(), in_pytorch(model, data, by_slices(ranks))[0].state_dict())


def test_a_bfloat16_checkpoint_with_its_text_and_the_librarys_collator_goes_back_into_a_folder():
    import datasets

    family = FAMILIES["llama"]
    family.make().bfloat16().save_pretrained("base")
    model = tf.AutoModelForCausalLM.from_pretrained("base")
    assert model.dtype == torch.bfloat16
    data, test = family.samples(2 * BATCH), family.samples(9)
    expected, _ = in_pytorch(copy.deepcopy(model).float(), data)
    tokenizer = tf.BertTokenizer({"[UNK]": 0, "[PAD]": 1})
    train, held = (
        datasets.Dataset.from_list([row | {"text": "unread"} for row in rows]) for rows in (data, test)
    )

    run = lockstep.fit(
        model,
        train,
        held,
        collate_fn=tf.DataCollatorForSeq2Seq(tokenizer),
        nproc=2,
        mixed_precision_dtype="none",
        **IN_ORDER,
    )
    model.save_pretrained("tuned")
    assert_close(run.weights(), expected.state_dict(), 1e-6)
    tuned = tf.AutoModelForCausalLM.from_pretrained("tuned").state_dict()
    assert_close(tuned, run.weights(), 0)

    batch = pad(test)
    result, labels = expected(**batch), batch["labels"][:, 1:]
    right = result.logits[:, :-1].argmax(-1) == labels
    assert run.metrics["perplexity"] == pytest.approx(math.exp(result.loss.item()), rel=1e-5)
    assert (run.metrics["count"], run.metrics["labels"]) == (9, (labels != -100).sum())
    assert run.metrics["accuracy"] == pytest.approx(100 * right.sum().item() / run.metrics["labels"])


def test_a_peft_model_trains_its_adapter_with_every_input_and_saves_it():
    import peft

    family = FAMILIES["bert"]
    family.make().save_pretrained("base")
    config = peft.LoraConfig(
        r=2, target_modules=["query", "value"], init_lora_weights=False, task_type="SEQ_CLS"
    )

    def base():
        return tf.BertForSequenceClassification.from_pretrained("base")

    model = peft.get_peft_model(base(), config).double()
    data = [
        row | {"token_type_ids": [token % 2 for token in row["input_ids"]]}
        for row in FAMILIES["roberta"].samples(2 * BATCH)
    ]
    expected, _ = in_pytorch(model, data)
    lockstep.fit(model, data, collate_fn=pad, nproc=2, **IN_ORDER)
    model.save_pretrained("adapter")
    assert_close(load_file("adapter/adapter_model.safetensors"), peft.get_peft_model_state_dict(expected))
    assert any("lora_A" in name for name in load_file("adapter/adapter_model.safetensors"))


@pytest.mark.filterwarnings("error:.*the rank count")
def test_a_collator_that_draws_masks_is_not_taken_for_a_model_that_sees_the_padding():
    words = ["[UNK]", "[PAD]", "[CLS]", "[MASK]", "[SEP]", *map(str, range(35))]
    collator = tf.DataCollatorForLanguageModeling(tf.BertTokenizer({word: n for n, word in enumerate(words)}))
    data = [text() for _ in range(2 * BATCH)]
    run = lockstep.fit(FAMILIES["bert"].make(), data, data, collate_fn=collator, **IN_ORDER)
    assert 0 < run.metrics["labels"] < sum(len(row["input_ids"]) for row in data) / 3


class WithHead(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.bert, self.head = backbone, nn.Linear(16, 2)

    def forward(self, ids):
        return self.head(self.bert(ids)[0][:, 0])


@pytest.mark.parametrize(("engine", "trains"), [("graph", False), ("graph", True), ("eager", False)])
def test_a_backbone_that_is_left_in_evaluation_mode_stays_in_it(engine, trains):
    backbone = tf.BertModel(tf.BertConfig(**FAMILIES["bert"].config, hidden_dropout_prob=0.9)).train(trains)
    data = [(torch.randint(4, 40, [6]), number % 2) for number in range(BATCH)]
    run = lockstep.fit(WithHead(backbone), data, data, **IN_ORDER | dict(lr=1e-12, engine=engine))
    assert (losses_of(run)[0] != pytest.approx(run.metrics["loss"], abs=1e-4)) == trains
    assert backbone.training == trains


def test_layer_drop_and_spec_augment_are_refused_with_the_remedy():
    family = FAMILIES["wav2vec2"]
    model = tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(**family.config | dict(apply_spec_augment=True)))
    with pytest.raises(lockstep.ExportError, match=r"pass layerdrop=0\.0, apply_spec_augment=False to"):
        lockstep.export(model, pad(family.samples(2)), "model.pt2")


def first_weights(family, folder, **flags):
    """Those of a new model of that family after a step that changes nothing."""
    batch = pad(family.samples(4))
    lockstep.export(family.make(), batch, "model.pt2")
    return Run(
        Path("run"), model="model.pt2", datadir=zoo.write_arrays(Path("arrays"), **batch), task="custom",
        init_checkpoint=folder, dtype="float64", lr=1e-300, train_steps=1, **flags,
    )  # fmt: skip


@pytest.mark.parametrize("name", ["mixtral", "vit"])
def test_first_weights_come_from_shards_that_have_other_names_and_pieces(name):
    saved = FAMILIES[name].make()
    saved.save_pretrained("saved", max_shard_size="8KB")
    index = json.loads(Path("saved/model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() != saved.state_dict().keys()
    run = first_weights(FAMILIES[name], "saved")
    assert_close(run.train().weights(), saved.state_dict(), 1e-200)

    shard = max(index.values())
    Path("saved", shard).unlink()
    Path("run").rename("done")
    run.attempt().expect(2, f"names the shard {shard}, which is missing")


def test_first_weights_keep_a_tensor_whose_wrapped_name_is_like_an_ignored_one():
    saved = FAMILIES["gpt2"].make().state_dict()
    wrapped = {f"_orig_mod.{name}": tensor + 1 for name, tensor in saved.items()}
    save_file(wrapped | {"transformer.h.0.attn.bias": torch.ones(1)}, "wrapped.safetensors")
    weights = first_weights(FAMILIES["gpt2"], "wrapped.safetensors").train().weights()
    assert_close(weights, {name: tensor + 1 for name, tensor in saved.items()}, 1e-200)


def test_first_weights_come_from_an_old_file_of_a_model_without_a_head():
    saved = FAMILIES["bert_spans"].make()
    old = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ): tensor + 1
        for name, tensor in saved.bert.state_dict().items()
    }
    save_file(old | {"embeddings.position_ids": torch.arange(64)[None]}, "old.safetensors")
    weights = (
        first_weights(FAMILIES["bert_spans"], "old.safetensors", init_exclude="qa_outputs").train().weights()
    )
    assert_close(
        {name: tensor for name, tensor in weights.items() if name.startswith("bert.")},
        {f"bert.{name}": tensor + 1 for name, tensor in saved.bert.state_dict().items()},
        1e-200,
    )
