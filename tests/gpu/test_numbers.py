"""What only a real GPU can show. tests/test_device.py has more, which also holds on a CPU."""

import functools
import os
import signal
import sys

import numpy as np
import pytest
import torch

import imported
from bench.idx import write_split
from gpu.gpus import CAPTURED
from harness import Run, assert_close, assert_identical, assert_same_run, wait_for
from task_cases import CASES, Case

NARROW = ["none", "bfloat16"]  # by default, float32 convolutions use TF32


def trained(gpu, run, ranks=1, captured=True, **options):
    result = gpu.attempt(run, ranks, **options).expect(0)
    assert (CAPTURED in result.out) == captured, result.out
    print(result.err, end="")
    return run


def gradients(run):
    """At a rate of 0, momentum is a weighted sum of all steps' gradients at the first weights."""
    state = run.optimizer_state()
    return torch.cat([state[name].flatten().double() for name in sorted(state) if "momentum" in name])


def assert_only_rounds(gpu, new_run, captured=True, **options):
    """With default flags, the GPU strays from float64 little further than the CPU's bfloat16 does.

    That is 0.2 to 2% for most models. Small batches under BatchNorm make it 20%, and for PointNet 90%.
    """
    new_run = functools.partial(new_run, lr=0, momentum=0.9)
    exact = gradients(new_run(device="cpu", dtype="float64").train())

    def error(run):
        return float((gradients(run) - exact).norm() / exact.norm())

    rounding = error(new_run(device="cpu", dtype="float32", mixed_precision_dtype="bfloat16").train())
    for precision, limit in zip(NARROW, (rounding, 2 * rounding), strict=True):
        run = new_run(dtype="float32", mixed_precision_dtype=precision)
        assert error(trained(gpu, run, captured=captured, **options)) < limit, precision


@pytest.mark.parametrize("ranks", [1, 2])
def test_mnist_passes_98_percent(ranks, gpu, real_data, tmp_path):
    run = Run(tmp_path, experiment="mnist", datadir=real_data / "mnist", epochs=4, target_accuracy=98)
    print("accuracy:", trained(gpu, run, ranks).column("accuracy", "eval")[-1])


@pytest.mark.parametrize("name", imported.MODELS)
def test_an_imported_model_matches_the_cpu(name, gpu, imports):
    flags = dict(dropout=0.0, dtype="float64", sync_batchnorm=True)
    run, reference = (
        trained(gpu, imports.run(name, **flags), 2),
        imports.run(name, **flags, device="cpu").train(),
    )
    # Llama computes its norms and angles in float32 whatever its weights are.
    assert_close(run.weights(), reference.weights(), 1e-6 if name == "rotary" else 1e-8)
    assert_only_rounds(gpu, functools.partial(imports.run, name, dropout=0.0))


@pytest.mark.parametrize("name", imported.MODELS)
def test_an_imported_models_graph_matches_eager(name, gpu, imports):
    for precision in NARROW:
        flags = dict(deterministic=True, mixed_precision_dtype=precision)
        eager = trained(gpu, imports.run(name, **flags, cuda_graphs=False), captured=False)
        assert_identical(trained(gpu, imports.run(name, **flags)), eager)


@pytest.mark.parametrize("name", CASES)
def test_each_task_with_default_flags_and_against_eager(name, gpu, tmp_path):
    case, replays = Case(name, tmp_path), name != "multitask"
    flags = dict(dtype="float32", global_batch_size=8, train_steps=12, drop_last=name.startswith("pointnet"))
    assert_only_rounds(gpu, functools.partial(case.run, **flags), replays)
    flags |= dict(deterministic=True, mixed_precision_dtype="bfloat16")
    eager = trained(gpu, case.run(**flags, cuda_graphs=False), captured=False)
    assert_identical(trained(gpu, case.run(**flags), captured=replays), eager)


@pytest.mark.parametrize("name", ["gpt2", "rotary"])
def test_a_vocabulary_that_is_padded(name, gpu, imports):
    assert_only_rounds(gpu, functools.partial(imports.run, name, dropout=0.0, vocabulary=2051))


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_compiled_blocks_are_captured_and_only_round(name, gpu, imports, tmp_path):
    def new_run(device="cuda", **flags):
        code = dict(compile=True, python=sys.executable, cache_dir=tmp_path) if device == "cuda" else {}
        return imports.run(name, dropout=0.0, device=device, **code, **flags)

    assert_only_rounds(gpu, new_run, timeout=400)


def test_cudnn_has_nothing_to_say_about_an_lstms_weights(gpu, imports):
    assert gpu.attempt(imports.run("lstm")).expect(0, CAPTURED).err == ""


def test_a_rollback_captures_anew(gpu, new_run, data, tmp_path):
    images, labels = data
    images[:, 0, 0] = np.where(np.arange(101) == 70, 255, 0)  # in step 5, a replay
    write_split(tmp_path / "data", "train", images, labels)
    flags = dict(shuffle=False, train_steps=6, mode="train", recovery_max_trials=1)
    run, reference = new_run(**flags), new_run(**flags).train(2, {"TEST_POISON": 1})
    assert (
        gpu.attempt(run, 2, {"TEST_POISON": 1}).expect(0, "step 5", "rolling back").out.count(CAPTURED) == 2
    )
    assert_close(run.weights(), reference.weights())


@pytest.mark.whole_gpu
@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, 137), (signal.SIGSTOP, 69)])
def test_a_rank_lost_during_replays_ends_the_job_and_the_resume_is_exact(number, code, new_run):
    flags = dict(
        device="cuda", deterministic=True, dtype="float32", dropout=0.2, drop_last=True, mode="train"
    )
    run = new_run(**flags, checkpoint_interval=10, train_steps=10**6, collective_timeout=15)
    with run.start(2) as job:
        wait_for(run.checkpoints, 120)
        os.kill(job.pid_of(1), number)
        result = job.finish(40)
        assert (result.code, CAPTURED in result.out) == (code, True), result
        assert "rank 1" in result.err
        wait_for(lambda: not job.members(), 10)
    steps = run.column("step")[-1] + 10
    assert_identical(run.train(2, train_steps=steps), new_run(**flags, train_steps=steps).train(2))


@pytest.mark.parametrize("precision", NARROW)
def test_virtual_ranks_have_the_same_bits_on_any_number_of_ranks(precision, gpu, new_run):
    flags = dict(virtual_ranks=5, dropout=0.2, dtype="float32", mixed_precision_dtype=precision)
    assert_same_run(*(trained(gpu, new_run(**flags), ranks, captured=False) for ranks in (1, 2)))
