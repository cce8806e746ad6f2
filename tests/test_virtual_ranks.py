"""--virtual_ranks: the same bits on any number of ranks and threads."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf

import hugging_face
import lockstep
from harness import Run, assert_close, assert_same_run
from python_data import Points
from task_cases import CASES, Case

# 101 samples in batches of 23: the five slices are uneven, and the last batch has 9.
NOISY = dict(model="convnet", hidden_sizes=4, num_layers=2, dropout=0.2, crop_padding=1, dtype="float32",
             global_batch_size=23, virtual_ranks=5, train_steps=7, clip_norm=0.1, ema_decay=0.5)  # fmt: skip
RESNET = dict(model="resnet18", stem="cifar", image_size=6, hidden_sizes=None, num_layers=None, dropout=None)


def test_a_virtual_rank_computes_what_a_real_one_does(new_run):
    flags = NOISY | dict(
        model="mobilenet_v2",
        hidden_sizes=None,
        num_layers=None,
        dtype="float64",
        train_steps=2,
        global_batch_size=24,
        virtual_ranks=3,
        lr=1e-4,
        drop_last=True,
    )
    virtual, real = new_run(**flags).train(2), new_run(**flags).train(3, virtual_ranks=0)
    assert any("running_var" in name for name in real.weights())
    assert_close(virtual.weights(), real.weights())
    assert virtual.column("loss") == pytest.approx(real.column("loss"), abs=1e-8)


def test_any_rank_count_and_any_resume(new_run):
    alone = new_run(**NOISY).train(num_threads=1)
    for ranks in (2, 3, 4, 5):
        assert_same_run(new_run(**NOISY).train(ranks), alone)
    resumed = new_run(**NOISY).train(3, train_steps=2).train(train_steps=5, num_threads=3).train(2)
    assert_close(resumed.weights(), alone.weights(), 0)
    assert_close(resumed.optimizer_state(), alone.optimizer_state(), 0)
    assert resumed.column("loss") == alone.column("loss")


def test_without_them_the_bits_do_differ(new_run):
    flags = NOISY | dict(virtual_ranks=0, dropout=0)
    assert new_run(**flags).train(1).column("loss") != new_run(**flags).train(3).column("loss")


SETTINGS = {
    "bfloat16": dict(mixed_precision_dtype="bfloat16"),
    "batch_norm": RESNET | dict(train_steps=2, drop_last=True),
    "libtorch_kernels": dict(own_kernels=False, recompute="*"),
    "accumulation": dict(batch_size=2, mixup=0.4),
    "empty_slices": dict(global_batch_size=33, train_steps=5),
    "two_threads": dict(slice_threads=2, model="mlp", num_layers=None, hidden_sizes=[300, 300]),
    "array": dict(lr=[0.05, 0.01]),
    "fused_array": dict(lr=[0.05, 0.01], fusion="on"),
    **{
        name: dict(optimizer=name, momentum=None, lr=1e-3, weight_decay=0.01)
        for name in ("adamw", "lamb", "muon")
    },
}
MORE_OPTIMIZERS = {
    name: dict(optimizer=name, momentum=None, lr=1e-3) for name in ("adam", "adadelta", "rmsprop", "lion")
}


@pytest.mark.parametrize(
    "name", [*SETTINGS, *(pytest.param(name, marks=pytest.mark.large) for name in MORE_OPTIMIZERS)]
)
def test_settings(name, new_run):
    flags = NOISY | (SETTINGS | MORE_OPTIMIZERS)[name]
    side_by_side = new_run(**flags).train(num_threads=4)
    assert_same_run(new_run(**flags).train(3, num_threads=1, shard_update="on"), side_by_side)


def test_messages_add_up_like_shared_memory(new_run):
    flags = NOISY | dict(model="mlp", num_layers=None, hidden_sizes=[2100, 2100], train_steps=2)  # two pieces
    alone = new_run(**flags).train()
    assert_same_run(new_run(**flags).train(3), alone)
    assert_same_run(new_run(**flags).train(3, all_reduce_alg="mpi"), alone)


@pytest.mark.parametrize("name", CASES)
def test_tasks(name, tmp_path):
    case = Case(name, tmp_path)
    flags = dict(dtype="float32", virtual_ranks=3, global_batch_size=9, drop_last=True, train_steps=3)
    flags |= {"dropout": 0.1} if "dropout" in case.options else {}
    assert_same_run(case.run(**flags).train(2), case.run(**flags).train(num_threads=3))


def fit_twice(make_model, data, folder, **settings):
    """On two ranks, and on one with three threads."""
    runs = []
    for ranks, threads in ((2, 1), (1, 3)):
        torch.manual_seed(0)
        model = make_model()
        run = lockstep.fit(
            model,
            data,
            data,
            nproc=ranks,
            num_threads=threads,
            engine="graph",
            virtual_ranks=3,
            epochs=2,
            global_batch_size=13,
            log_steps=1,
            model_dir=folder / str(ranks),
            **settings,
        )
        runs.append(Run(Path(run.path)))
    return runs


def test_python_data_with_batch_norm_noise_and_metrics(tmp_path):
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Linear(5, 8), torch.nn.BatchNorm1d(8), torch.nn.RReLU(), torch.nn.Linear(8, 3)
            self.layers = torch.nn.Sequential(*layers)

        def forward(self, x):
            return self.layers(x + torch.randn_like(x) * torch.rand(5))

    def in_order(outputs, targets):
        return {"weighted": (outputs[:, 0] * torch.arange(len(targets))).sum().item()}

    loss = torch.nn.CrossEntropyLoss(weight=torch.tensor([0.3, 1.7, 0.9]))
    runs = fit_twice(Noisy, Points(noise=True), tmp_path, loss=loss, metrics=in_order)
    assert_same_run(*runs)
    assert len(set(runs[0].column("weighted", "eval"))) == 2


def test_a_decoder_on_uneven_lengths(tmp_path):
    data = [hugging_face.with_prompt() for _ in range(40)]
    config = tf.LlamaConfig(**hugging_face.DECODER, attention_dropout=0.1)
    settings = dict(collate_fn=hugging_face.pad, optimizer="adamw", lr=1e-3, batch_size=3)
    assert_same_run(*fit_twice(lambda: tf.LlamaForCausalLM(config), data, tmp_path, **settings))


def test_adapters_over_a_base_of_16_bits(tmp_path):
    def make_model():
        base = tf.LlamaForCausalLM(tf.LlamaConfig(**hugging_face.DECODER)).bfloat16()
        return peft.get_peft_model(base, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))

    data = [{"input_ids": row, "labels": row} for row in torch.randint(hugging_face.IDS, (40, 8))]
    assert_same_run(*fit_twice(make_model, data, tmp_path, lr=0.1, recompute="auto"))


def test_the_global_batch_counts_virtual_ranks_and_spare_threads_run_them_side_by_side(new_run):
    run = new_run(global_batch_size=None, batch_size=3, virtual_ranks=8, train_steps=1, num_threads=7)
    run.attempt(2, slice_threads=2).expect(0, "global batch 24 ", "rank 0 runs 4, 3 at a time")
    run.attempt(train_steps=2).expect(2, "slice_threads is 1 but was 2")
    run.attempt(train_steps=2, slice_threads=2, virtual_ranks=4).expect(2, "virtual_ranks is 4 but was 8")


def test_a_divergence_names_the_real_rank(new_run, data):
    poison = {"TEST_POISON": data[0][15, 0, 0] / 127.5 - 1}
    assert list(data[0][:16, 0, 0]).count(data[0][15, 0, 0]) == 1
    new_run(virtual_ranks=8, shuffle=False).attempt(3, poison).expect(3, "rank 2 on", "step 1:")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (dict(virtual_ranks=1), "has work for at most 1 rank, not 2"),
        (dict(virtual_ranks=2, sync_batchnorm=True), "can't be combined with --virtual_ranks"),
        (dict(virtual_ranks=2, batch_size="auto"), "needs a number for --batch_size"),
        (dict(slice_threads=2), "has no effect with --virtual_ranks 0"),
        (dict(virtual_ranks=16, model="normalised_mlp"), "fewer --virtual_ranks"),
    ],
)
def test_refusals(flags, words, new_run):
    new_run(**flags).attempt(2).expect(2, words)


def test_a_resume_on_another_processor_says_that_the_bits_may_differ(new_run):
    run = new_run(virtual_ranks=2).train(train_steps=1)
    platform = json.loads((run.checkpoints()[-1] / "manifest.json").read_text())["platform"]
    assert platform["LibTorch"] == torch.__version__.split("+")[0]
    assert "may differ" not in run.attempt(2, train_steps=2).expect(0).err
    run.attempt(env={"ATEN_CPU_CAPABILITY": "default"}, train_steps=3, own_kernels=False).expect(
        0,
        "its bits may differ: processor is ",
        f"but was {platform['processor']}",
        "own_kernels is false but was true",
    )


def test_so_does_a_resume_with_another_libtorch(new_run):
    run = new_run(virtual_ranks=2).train(train_steps=1)
    run.edit_manifest(lambda manifest: manifest["platform"].update(LibTorch="2.0.1"))
    now = torch.__version__.split("+")[0]
    run.attempt(train_steps=2).expect(
        0, f"may differ: LibTorch is {now} but was 2.0.1", "resuming from step 1"
    )
