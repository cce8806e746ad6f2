"""Frozen weights: held once, in their stored type, and with save_frozen=false written once."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import lockstep
from harness import assert_close, assert_identical, execute

FIRST_LAYER = dict(freeze="fc1", checkpoint_interval=5)


def frozen_files(run):
    return list(run.folder.glob("frozen-*.safetensors"))


def test_a_checkpoint_holds_only_what_trains_and_the_moved_folder_resumes(new_run, tmp_path):
    first = new_run().train(train_steps=2).folder.rename(tmp_path / "first")
    flags = FIRST_LAYER | dict(init_checkpoint=first, ema_decay=0.5)
    whole, run = new_run(**flags).train(2), new_run(**flags, save_frozen=False).train(2, train_steps=10)
    (frozen,) = frozen_files(run)
    assert set(load_file(frozen)) == {"fc1.weight", "fc1.bias"}
    for checkpoint in run.checkpoints():
        assert set(load_file(checkpoint / "model.safetensors")) == set(whole.weights()) - set(
            load_file(frozen)
        )

    written = frozen.stat().st_ino
    shutil.rmtree(first)
    run.folder = run.options["model_dir"] = run.folder.rename(tmp_path / "moved")
    assert_identical(run.train(2), whole)
    assert [file.stat().st_ino for file in frozen_files(run)] == [written]
    assert set(run.weights(export="best")) == set(whole.weights())
    formats = [json.loads((one.checkpoints()[-1] / "manifest.json").read_text()) for one in (whole, run)]
    assert [manifest["format_version"] for manifest in formats] == [1, 2]


def test_a_resume_may_change_save_frozen(new_run):
    run = new_run(**FIRST_LAYER).train(train_steps=5).train(train_steps=10, save_frozen=False).train()
    assert_identical(run, new_run(**FIRST_LAYER).train())


def test_files_that_leave_the_frozen_weights_out_are_first_weights_too(new_run, tmp_path):
    rates = dict(lr=[0.05, 0.01])
    whole, run = (
        new_run(**FIRST_LAYER, **rates).train(),
        new_run(**FIRST_LAYER, **rates, save_frozen=False).train(),
    )

    def loss_of(weights):
        return new_run(mode="eval", init_checkpoint=weights).train().column("loss", "eval")

    expected = loss_of(whole.folder / "export/latest/model-1.safetensors")
    assert loss_of(run.folder / "export/latest/model-1.safetensors") == expected
    assert loss_of(run.checkpoints()[-1] / "model-1.safetensors") == expected
    (tmp_path / "far/away").mkdir(parents=True)
    alone = shutil.copy(run.folder / "export/latest/model-1.safetensors", tmp_path / "far/away")
    new_run(mode="eval", init_checkpoint=alone).attempt().expect(2, frozen_files(run)[0].name, "copy that")
    shutil.copy(frozen_files(run)[0], tmp_path / "far/away")
    assert loss_of(alone) == expected


@pytest.mark.parametrize("damage", ["changed", "missing"])
def test_a_damaged_frozen_file_is_named(damage, new_run):
    run = new_run(**FIRST_LAYER, save_frozen=False).train(train_steps=5)
    (frozen,) = frozen_files(run)
    frozen.unlink() if damage == "missing" else frozen.write_bytes(frozen.read_bytes()[:-8] + b"damaged!")
    run.attempt().expect(2, frozen.name, "no good checkpoint")


@pytest.mark.parametrize("fusion", ["on", "off"])
def test_members_whose_frozen_weights_differ_keep_their_own(fusion, new_run):
    array = new_run(**FIRST_LAYER, init_seed=[3, 4], fusion=fusion, save_frozen=False)
    array.train(2, train_steps=5).train(2)
    for member, seed in enumerate([3, 4]):
        assert_close(array.weights(member), new_run(**FIRST_LAYER, init_seed=seed).train().weights())


def test_members_that_are_frozen_after_they_have_trained_keep_their_own(new_run):
    def frozen_late(**flags):
        run = new_run(**flags).train(train_steps=5).train(train_steps=10, freeze="fc1", allow_change="freeze")
        return run.train(freeze="fc1")

    assert_close(frozen_late(lr=[0.05, 0.01], fusion="on").weights(1), frozen_late(lr=0.01).weights())


@pytest.mark.parametrize("space", ["lr: {low: 0.01, high: 0.1}", "init_seed: {low: 1, high: 99}"])
def test_a_search_takes_the_frozen_weights_from_round_to_round(space, new_run, tmp_path):
    (tmp_path / "space.yaml").write_text(space)
    flags = dict(mode="tune", search_space=tmp_path / "space.yaml", train_steps=None, epochs=4, eta=2)
    results = [
        new_run(**flags, freeze="fc1", max_array_size=size, save_frozen=saved).train().folder
        for saved, size in ((True, 4), (False, 3))
    ]
    assert_close(*(load_file(folder / "best/model.safetensors") for folder in results))


@pytest.mark.parametrize(
    ("name", "trained", "flags"),
    [
        ("gpt2", "ln_2", {}),
        ("gpt2", "ln_2", dict(mixed_precision_dtype="bfloat16", recompute="auto")),
        ("rotary", "input_layernorm", dict(lr=[0.01, 0.02], fusion="on")),
        ("resnet", "bn1", dict(lr=[0.01, 0.02], fusion="on")),
    ],
)
def test_16_bits_are_held_as_stored_and_give_the_bits_of_32(name, trained, flags, imports, tmp_path):
    short = dict(epochs=None, train_steps=2, mode="train_and_post_eval", validation_steps=1)
    weights = imports.run(name, **short).train().weights()
    stays = {key for key, tensor in weights.items() if tensor.dim() > 1}
    for dtype in (torch.bfloat16, torch.float32):
        stored = {key: t.bfloat16().to(dtype) if key in stays else t for key, t in weights.items()}
        save_file(stored, tmp_path / f"{dtype}.safetensors")
    narrow, wide = (
        imports.run(
            name, **short | flags, freeze=sorted(stays), init_checkpoint=tmp_path / f"{dtype}.safetensors"
        )
        for dtype in (torch.bfloat16, torch.float32)
    )
    member = 1 if "lr" in flags else None
    result = narrow.train(2, train_steps=1).train(2).weights(member)
    assert {result[key].dtype for key in stays} == {torch.bfloat16}
    assert any(trained in key and not torch.equal(result[key], weights[key]) for key in weights)
    widened = {key: tensor.float() if key in stays else tensor for key, tensor in result.items()}
    assert_close(widened, wide.train(2).weights(member), 0)


def with_lora(dtype=torch.float64, **lora):
    import peft
    import transformers

    torch.manual_seed(0)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=8, **rates)
    base = transformers.GPT2LMHeadModel(config).to(dtype)
    settings = dict(r=3, lora_alpha=6, fan_in_fan_out=True, task_type="CAUSAL_LM") | lora
    return peft.get_peft_model(base, peft.LoraConfig(**settings)).train()


IDS = torch.randint(50, (12, 8), generator=torch.Generator().manual_seed(0))
TEXTS = [{"input_ids": row, "labels": row} for row in IDS]
FIT = dict(shuffle=False, global_batch_size=6, epochs=2, device="cpu")


def in_pytorch(model, rate):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for ids in [*IDS.split(6)] * 2:
        optimizer.zero_grad()
        logits = model(input_ids=ids).logits[:, :-1]
        nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
    return model.state_dict()


def test_each_member_of_a_lora_array_is_peft_with_its_rate_and_alpha(tmp_path):
    rates, alphas = [0.5, 0.5, 2], [2, 12, 12]
    model = with_lora(use_rslora=True)
    expected = [
        in_pytorch(with_lora(use_rslora=True, lora_alpha=alpha), rate)
        for rate, alpha in zip(rates, alphas, strict=True)
    ]
    flags = FIT | dict(lr=rates, lora_alpha=alphas, model_dir=tmp_path, nproc=2)
    lockstep.fit(model, TEXTS, TEXTS, **flags | dict(epochs=1), fusion="off")
    run = lockstep.fit(model, TEXTS, TEXTS, **flags, fusion="on", recompute="auto")
    (frozen,) = map(load_file, tmp_path.glob("frozen-*"))
    for member, state in enumerate(expected):
        own = load_file(tmp_path / f"export/latest/model-{member}.safetensors")
        assert all("lora_" in name for name in own)
        assert_close(own | frozen, state, 1e-6)  # Transformers takes the loss in float32

    assert model.peft_config["default"].lora_alpha == run.lora_alpha == alphas[run.member]
    assert model.eval()(input_ids=IDS, labels=IDS).loss.item() == pytest.approx(run.metrics["loss"], abs=1e-5)
    torch.save((TEXTS, TEXTS), data := tmp_path / "texts.pt")
    (source := tmp_path / "texts.py").write_text(
        f"import torch\ndef load(): return torch.load({str(data)!r})"
    )
    kept = [word for word in run.command if word.startswith(("--model=", "--python=", "--task="))]
    kept.append(f"--data_source={source}:load")
    weights = tmp_path / f"export/latest/model-{run.member}.safetensors"
    command = ["trainer", *kept, "--experiment=plain", "--mode=eval", f"--init_checkpoint={weights}"]
    environment = {"PYTHONPATH": lockstep.__path__[0] + "/.."}
    execute([*command, f"--model_dir={tmp_path / 'again'}"], env=environment).expect(0)
    (line,) = map(json.loads, (tmp_path / "again/metrics.jsonl").read_text().splitlines())
    assert line["loss"] == pytest.approx(run.metrics["loss"])
    further = [*command, f"--model_dir={tmp_path / 'further'}", "--mode=train"]
    execute(further, env=environment).expect(2, f"was trained with --lora_alpha {run.lora_alpha:g}")

    model.get_input_embeddings().weight.add_(1)
    with pytest.raises(lockstep.TrainingError, match="other frozen weights"):
        lockstep.fit(model, TEXTS, TEXTS, **flags)


def test_seeds_draw_new_adapters_over_a_base_of_16_bits(tmp_path):
    model = with_lora(torch.bfloat16)
    lockstep.fit(
        copy.deepcopy(model), TEXTS, **FIT, lr=0.5, init_seed=[1, 2], model_dir=tmp_path, fusion="on"
    )
    (frozen,) = map(load_file, tmp_path.glob("frozen-*"))
    assert {tensor.dtype for tensor in frozen.values()} == {torch.bfloat16}
    first, second = (load_file(tmp_path / f"export/latest/model-{member}.safetensors") for member in (0, 1))
    assert all(not torch.equal(first[name], second[name]) for name in first)

    shutil.rmtree(tmp_path / "checkpoints")
    solo = lockstep.fit(copy.deepcopy(model), TEXTS, **FIT, lr=0.5, init_seed=2, model_dir=tmp_path)
    assert_close(second | frozen, solo.weights(), 1e-5)
    assert_close({name: model.state_dict()[name] for name in frozen}, frozen, 0)


def test_settings_for_adapters_need_new_adapters(new_run, tmp_path):
    new_run(lora_alpha=4).attempt().expect(2, "--lora_alpha needs", "peft")
    with pytest.raises(lockstep.TrainingError, match=r"lora_B.*is not zero"):
        lockstep.fit(
            with_lora(init_lora_weights=False), TEXTS, **FIT, init_seed=1, model_dir=tmp_path / "run"
        )
