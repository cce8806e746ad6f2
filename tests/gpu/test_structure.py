"""What the CUDA build asks of a GPU, as the double logs it."""

import re
import sys
from pathlib import Path

import pytest
import torch

import imported
import lockstep
import python_data
from gpu.gpus import CAPTURED, EAGER, MEMORY, PRECISIONS, large_job
from harness import Run, execute
from task_cases import CASES, Case

FULL_STEPS = dict(
    dtype="float32",
    global_batch_size=4,
    train_steps=6,
    drop_last=True,
    mode="train_and_post_eval",
    checkpoint_interval=6,
)


def assert_replays_an_eager_step(result):
    """The third step is the last that is eager, and the fifth is the first that only replays."""
    assert result.expect(0).out.count(CAPTURED) == 1
    assert result.err == ""
    for log in result.logs:
        assert log.starting("refuse") == []
        assert log.starting("collective") == result.logs[0].starting("collective")
        eager, replayed = log.steps()[2], log.steps()[4]
        graph = replayed.after("replay").work()
        assert eager.work()[-len(graph) :] == graph
        # Outside the graph are only the batch, the rate and the generator's seed.
        for step in (eager, replayed):
            before = step.work()[: -len(graph)]
            assert [line for line in before if line.startswith("kernel") and "Fill" not in line] == []
        assert eager.starting("wait") + replayed.starting("wait", "memory") == []
        assert bool(replayed.starting("collective")) == (len(result.logs) > 1)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_real_mnist_on_two_ranks(precision, gpu, real_data, tmp_path):
    flags = dict(experiment="mnist", datadir=real_data / "mnist", epochs=1, mixed_precision_dtype=precision)
    assert_replays_an_eager_step(gpu.attempt(Run(tmp_path / "run", **flags), 2))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", [name for name in CASES if name != "multitask"])
def test_each_task(name, precision, gpu, tmp_path):
    run = Case(name, tmp_path).run(**FULL_STEPS, mixed_precision_dtype=precision)
    assert_replays_an_eager_step(gpu.attempt(run, 2, deterministic=precision == "none"))


def test_a_task_that_chooses_on_the_host_is_not_captured(gpu, tmp_path):
    (log,) = gpu.attempt(Case("multitask", tmp_path).run(**FULL_STEPS)).expect(0).logs
    assert (len(log.steps()), log.starting("capture")) == (6, [])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", imported.MODELS)
def test_an_imported_model(name, precision, gpu, imports):
    result = gpu.attempt(imports.run(name, mixed_precision_dtype=precision), 2)
    assert_replays_an_eager_step(result)
    assert ["replay" in step for step in result.logs[0].steps()] == [
        *[False] * 3,
        True,
        True,
        False,
        *[True] * 5,
        False,
    ]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_vocabulary_in_chunks(precision, gpu, tmp_path):
    flags = dict(
        experiment="transformer",
        fake_data=True,
        generated_samples=32,
        vocab_size=2**16,
        sequence_length=300,
        width=8,
    )
    run = Run(
        tmp_path / "run",
        **flags | FULL_STEPS | dict(mode="train"),
        mixed_precision_dtype=precision,
        print_graphs=True,
    )
    assert_replays_an_eager_step(gpu.attempt(run).expect(0, "lockstep::linear_cross_entropy"))


@pytest.mark.parametrize("name", ["gpt2", "rotary"])
def test_a_decoder_builds_no_causal_mask_and_keeps_its_logits_padded_and_narrow(name, gpu, imports):
    """A batch has 12 samples of 16 tokens, so that only a mask is 16 by 16."""
    flags = dict(
        mixed_precision_dtype="bfloat16", global_batch_size=12, train_steps=2, epochs=None, mode="train"
    )
    step = imports.run(name, vocabulary=2051, **flags).operators(gpu.attempt)[1]
    attentions = [line.split() for line in step if line.startswith("aten::scaled_dot_product_attention ")]
    # The last arguments: the mask, dropout, is_causal, the scale, grouped queries.
    assert {(line[-5], line[-3]) for line in attentions} == {("None", "True")}
    assert [line for line in step if "Bool[" in line and "16, 16]" in line] == []
    assert any("BFloat16[192, 2112]" in line for line in step)
    assert [line for line in step if re.search(r"[^B]Float\[(192|12, 16), 2(051|112)\]", line)] == []


def test_frozen_weights_and_a_checkpoint_that_is_streamed(gpu, imports):
    flags = dict(freeze="*.mlp", save_frozen=False, checkpoint_buffer_mb=0, shard_update="on", momentum=0.9)
    run = imports.run("gpt2", **flags, lr=[0.01, 0.02], recompute="auto")
    assert_replays_an_eager_step(gpu.attempt(run, 2))


def test_a_batch_that_does_not_fit_is_explained_or_cut(gpu, new_run):
    too_large = dict(share=1.5, epochs=1, mode="train")
    gpu.attempt(large_job(new_run, **too_large)).expect(1, "out of memory", "the activations take most")
    gpu.attempt(large_job(new_run, **too_large, batch_size="auto")).expect(0, "accumulation steps")


def test_recomputation_with_dropout(gpu, imports):
    assert_replays_an_eager_step(
        gpu.attempt(imports.run("gpt2", recompute="auto", mixed_precision_dtype="bfloat16"), 2)
    )


@pytest.mark.parametrize(
    "flags",
    [
        dict(lr=[0.1, 0.2, 0.3]),
        dict(lr=[0.1, 0.2], fusion="off"),
        dict(lr=[0.1, 0.2], shard_update="on", clip_norm=1, bucket_mb=0.01),
        dict(sync_batchnorm=True, accumulation_steps=2, ema_decay=0.8, lr_scheduler_type="cosine"),
        dict(device_data=False, crop_padding=1, flip=True),
        dict(
            optimizer="muon",
            shard_update="on",
            layer_decay=0.5,
            mixup=[1, 0],
            cutmix=1,
            ema_decay=0.9,
            ema_warmup=True,
        ),
        dict(
            optimizer="lamb",
            beta2=0.99,
            momentum=None,
            weight_decay=0.1,
            shard_update="on",
            lr_scheduler_type="plateau",
            trivial_augment=True,
            param_groups=[{"match": "bn", "optimizer": "lion"}],
        ),
    ],
    ids=["fused", "unfused", "sharded", "accumulating", "streamed", "muon", "lamb"],
)
def test_arrays_and_options_on_three_ranks(flags, gpu, new_run):
    assert_replays_an_eager_step(gpu.attempt(new_run(model="normalised_mlp", drop_last=True, **flags), 3))


@pytest.mark.parametrize("name", [*(name for name in CASES if name != "multitask"), *imported.MODELS])
def test_no_host_value_changes_between_steps(name, gpu, imports, tmp_path):
    run = Case(name, tmp_path).run(**FULL_STEPS) if name in CASES else imports.run(name)
    steps = run.operators(gpu.attempt, lr_scheduler_type="cosine")
    assert steps[1] == steps[2] != []


def test_an_lstm_leaves_neither_its_dropout_nor_its_precision_to_cudnn(gpu, imports):
    step = imports.run("lstm", mixed_precision_dtype="bfloat16").operators(gpu.attempt)[1]
    calls = [line for line in step if line.startswith("aten::lstm ")]
    # The last arguments: biases, layers, dropout, training, bidirectional, batch first.
    assert [line.split()[-6:] for line in calls] == [["True", "1", "0.", "True", "False", "True"]] * 2
    assert not any("BFloat16" in line for line in calls)
    assert any(line.startswith("aten::dropout Float[16, 16, 32] 0.1") for line in step)


def test_nccl_does_not_register_a_graphs_buffers_unless_asked(gpu, new_run):
    for asked, used in (({}, 0), ({"NCCL_GRAPH_REGISTER": 1}, 1)):
        for log in gpu.attempt(new_run(train_steps=1), 2, asked).expect(0).logs:
            assert log.starting("connect") == [f"connect NCCL_GRAPH_REGISTER={used}"]


def failing(call, nth=1, rank=1):
    return {"DOUBLE_FAIL": call, "DOUBLE_FAIL_NTH": nth, "DOUBLE_FAIL_RANK": rank}


@pytest.mark.parametrize(
    "fault",
    [
        failing("cudaStreamBeginCapture"),
        failing("cudaLaunchKernel in capture", 1),
        failing("cudaLaunchKernel in capture", 700),  # in backward, after some buckets have left
        failing("cudaMalloc in capture", 100),
        failing("cudaGraphInstantiateWithFlags"),
    ],
    ids=lambda fault: f"{fault['DOUBLE_FAIL']} {fault['DOUBLE_FAIL_NTH']}",
)
def test_after_a_failed_capture_all_ranks_get_their_memory_back_and_go_on_eagerly(fault, gpu, new_run):
    job = dict(share=2 * 0.3, dropout=0.2, bucket_mb=1, epochs=1)  # dropout more than doubles the activations
    result = gpu.attempt(large_job(new_run, **job), 2, fault).expect(0, EAGER, "rank 1 on")
    reference = gpu.attempt(large_job(new_run, **job, cuda_graphs=False), 2).expect(0)
    for log, eager in zip(result.logs, reference.logs, strict=True):
        assert log.starting("replay") == []
        assert log.starting("collective") == eager.starting("collective")
        assert log.steps()[5].work() == eager.steps()[5].work()
        assert max(eager.memory()) > MEMORY / 2


def test_when_nccl_fails_in_a_capture_the_job_ends_once_and_names_the_remedy(gpu, new_run):
    result = gpu.attempt(new_run(collective_timeout=10), 2, failing("ncclAllReduce in capture"))
    result.expect(2, "rank 1 on", "NCCL failed", "--cuda_graphs=false")
    assert EAGER not in result.out


@pytest.mark.parametrize("call", ["cudaGraphLaunch", "cudaEventQuery", "ncclAllReduce"])
def test_a_failure_outside_a_capture_names_the_rank(call, gpu, new_run):
    gpu.attempt(new_run(), 2, failing(call, 2)).expect(1, "rank 1 on")


@pytest.mark.parametrize("nth", [1, 2, 3])
def test_every_allocation_can_reclaim_the_cache(nth, gpu, new_run):
    result = gpu.attempt(new_run(hidden_sizes=[2048, 2048]), 1, failing("cudaMalloc", nth, 0)).expect(0)
    assert result.logs[0].starting("refuse") == ["refuse cudaMalloc cudaErrorMemoryAllocation"]


def test_a_job_with_room_to_spare_is_captured_once(gpu, new_run):
    (log,) = gpu.attempt(new_run()).expect(0).logs
    assert log.count("capture begin") == 1


@pytest.mark.parametrize("source", ["of_uneven_length", "of_even_length"])
def test_python_data_is_captured_unless_its_shapes_vary(source, gpu, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 3))
    ids = torch.zeros(2, 4).long()
    loss = dict(loss=lambda x, y: (x[..., 0] - y).square().mean(), example_target=ids)
    lockstep.export(model, ids, tmp_path / "model.pt2", dynamic_shapes=[{1: torch.export.Dim.AUTO}], **loss)
    flags = dict(data_source=f"{python_data.__file__}:{source}", python=sys.executable, task="custom")
    run = Run(tmp_path / "run", model=tmp_path / "model.pt2", **FULL_STEPS | flags)
    result = gpu.attempt(run, 2, {"PYTHONPATH": Path(lockstep.__file__).parents[1]})
    if source == "of_even_length":
        assert_replays_an_eager_step(result)
        assert result.logs[0].switches() > {"cudnn_autotune", "cudnn_attention"}
        return
    assert result.logs[0].switches() == {"tf32_cudnn"}
    asked = gpu.attempt(
        run, 1, {"PYTHONPATH": Path(lockstep.__file__).parents[1]}, cudnn_autotune=True, train_steps=7
    )
    assert asked.expect(0).logs[0].switches() == {"tf32_cudnn", "cudnn_autotune"}
    result.expect(0, "steps run eagerly, and not as a CUDA graph, because the batches' shapes vary")
    for log in result.logs:
        assert (len(log.steps()), log.starting("capture", "refuse")) == (6, [])
        assert log.starting("collective") == result.logs[0].starting("collective")


@pytest.mark.parametrize(
    ("flags", "switches"),
    [
        ({}, {"tf32_cudnn"}),
        (dict(tf32=True), {"tf32_cudnn", "tf32_products"}),
        (dict(tf32=False), set()),
    ],
)
def test_float32_products_use_tf32_only_when_asked(flags, switches, gpu, new_run):
    (log,) = gpu.attempt(new_run(train_steps=1, **flags)).expect(0).logs
    assert log.switches() == switches | {"cudnn_autotune", "cudnn_attention"}


def test_the_version_names_cuda_in_a_form_that_the_doctor_takes():
    execute(["trainer", "--version"]).expect(0, "CUDA")
    assert re.search("^ok +host ", execute(["trainrun", "doctor", "-np", 1]).out, re.MULTILINE)


def test_virtual_ranks_run_eagerly_and_exchange_pieces(gpu, new_run):
    result = gpu.attempt(new_run(**FULL_STEPS, virtual_ranks=3), 2).expect(
        0, "each virtual rank has its own seed"
    )
    first, second = (log.starting("collective") for log in result.logs)
    assert first == second
    assert any("ncclSend" in line for line in first)
