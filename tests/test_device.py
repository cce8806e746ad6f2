"""What must hold on any device. gpu-check runs this file with LOCKSTEP_TEST_DEVICE=cuda."""

import copy

import pytest
import torch

import oracle
from bench import models
from harness import DEVICE, assert_close, assert_identical, execute, mpirun, write_images

# A CPU has no graphs, so there the test trainer stands in with a device that keeps their rules.
GRAPHS = {"TEST_REPLAY": -1} if DEVICE == "cpu" else {}


@pytest.fixture
def network_run(new_run, tmp_path):
    write_images(tmp_path / "data", (28, 28))
    usual = dict(
        model="mnist", image_size=28, lr=0.01, crop_padding=3, flip=True, deterministic=True, device=DEVICE
    )
    return lambda **options: new_run(**usual | options)


# On a CPU, one rank without resident data is the reference itself.
@pytest.mark.parametrize(
    ("ranks", "resident"), [(1, True), (2, False), (2, True), *[(1, False)] * (DEVICE != "cpu")]
)
def test_matches_the_cpu(ranks, resident, network_run):
    flags = dict(optimizer="adamw", lr=0.001, eps=1e-4, weight_decay=0.1, clip_norm=1, sync_batchnorm=True)
    reference = network_run(**flags, device="cpu").train()
    run = network_run(**flags, device_data=resident, bucket_mb=0.01).train(ranks)
    assert_close(run.weights(), reference.weights())
    assert run.column("correct", "eval") == reference.column("correct", "eval")


if DEVICE != "cpu":  # test_parity.py holds the CPU's rules to torch.optim

    @pytest.mark.parametrize(
        "flags",
        [
            {"nesterov": True},
            {"optimizer": "adam", "amsgrad": True},
            {"optimizer": "adadelta"},
            *(
                {"optimizer": name, "lr": 0.001, "momentum": None, "weight_decay": 0.1}
                for name in ("rmsprop", "lion", "lamb", "muon")
            ),
        ],
    )
    def test_each_update_rule_matches_the_cpu(flags, new_run):
        assert_close(new_run(device=DEVICE, **flags).train().weights(), new_run(**flags).train().weights())


@pytest.mark.parametrize("ranks", [1, 2, 3])  # with two, the order of a sum can't show
def test_graph_matches_eager(ranks, new_run):
    flags = dict(
        device=DEVICE,
        deterministic=True,
        dtype="float32",
        dropout=0.2,
        lr_scheduler_type="cosine",
        accumulation_steps=2,
    )
    replayed, eager = new_run(**flags, steps_in_flight=2), new_run(**flags, cuda_graphs=False)
    assert replayed.attempt(ranks, GRAPHS).expect(0).out.count("replay as one CUDA graph") == 1
    assert "CUDA graph" not in eager.attempt(ranks, GRAPHS).expect(0).out
    assert_identical(replayed, eager)
    assert replayed.column("loss") == eager.column("loss")


def test_the_replaying_cpu_refuses_a_step_that_reads_a_host_counter(new_run):
    new_run(device="cpu").attempt(env={"TEST_REPLAY": -1, "TEST_HOST_VALUE": 1}).expect(
        1, "a replay would repeat 'aten::mul"
    )


def test_a_model_that_cannot_be_captured_runs_eagerly_on_all_ranks(new_run):
    flags = dict(device=DEVICE, deterministic=True, dropout=0.2)
    run = new_run(**flags)
    result = run.attempt(2, {"TEST_REPLAY": 1} if DEVICE == "cpu" else {"TEST_SYNC": "forward"}).expect(0)
    assert result.out.count("steps run eagerly, because") == 1
    assert_identical(run, new_run(**flags, cuda_graphs=False).train(2))


@pytest.mark.parametrize(("precision", "ranks"), [("none", 2), ("none", 3), ("bfloat16", 2), ("float16", 2)])
def test_resume_is_exact(precision, ranks, network_run):
    flags = dict(dtype="float32", mixed_precision_dtype=precision, steps_in_flight=2, mode="train")
    resumed = network_run(**flags).train(ranks, GRAPHS, train_steps=9).train(ranks, GRAPHS)
    assert_identical(resumed, network_run(**flags).train(ranks, GRAPHS))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_follows_autocast_and_not_float32(precision, new_run, data, tmp_path):
    model = models.Mlp([36, 256, 128, 10])
    flags = dict(device=DEVICE, dtype="float32", tf32=False, **oracle.starting_from(model, tmp_path))
    flags |= dict(loss_scale=1) if precision == "float16" else {}

    def distance(run, steps, autocast):
        peer, ours = copy.deepcopy(model), run.weights()
        losses = oracle.train(
            peer, torch.optim.SGD(peer.parameters(), 0.05, 0.9), data, steps=steps, autocast=autocast
        )
        weights = torch.cat([(ours[name] - tensor).flatten() for name, tensor in peer.state_dict().items()])
        return weights.norm(), (torch.tensor(run.column("loss")) - torch.tensor(losses)).norm()

    # One rank rounds exactly where autocast does. Two also round each slice's gradient.
    dtype = getattr(torch, precision)
    alone = new_run(**flags, mixed_precision_dtype=precision, train_steps=1).train()
    assert distance(alone, 1, dtype)[0] < distance(alone, 1, None)[0] / 10
    pair = new_run(**flags, mixed_precision_dtype=precision, train_steps=5).train(2)
    assert distance(pair, 5, dtype)[1] < distance(pair, 5, None)[1]
    assert distance(pair, 5, dtype)[1] < torch.finfo(dtype).eps / 2


def test_an_overflow_skips_the_update_and_halves_the_scale_on_all_ranks(new_run, tmp_path):
    model = models.Mlp([36, 256, 128, 10])
    with torch.no_grad():
        model.fc3.weight *= 3000
    run = new_run(device=DEVICE, dtype="float32", amp=True, lr=1e-7, **oracle.starting_from(model, tmp_path))
    run.attempt(2, train_steps=1).expect(0, "step 1: float16 overflowed")
    assert_close(run.weights(), model.state_dict(), 0)
    skipped = 1 + run.attempt(2).expect(0).out.count("float16 overflowed")
    assert 1 < skipped < 20
    assert run.optimizer_state()["loss_scale"] == 65536 / 2**skipped
    assert run.optimizer_state()["fc1.weight.step"] == 20 - skipped


def test_a_fixed_loss_scale_is_undone_before_clipping(new_run):
    flags = dict(device=DEVICE, dtype="float32", amp=True, clip_norm=0.1, train_steps=5)
    small, large = (new_run(**flags, loss_scale=scale).train().weights() for scale in (64, 1024))
    assert_close(small, large, 1e-5)


def test_asking_for_gpus_that_are_not_there_is_an_error(new_run):
    run = new_run(device="cuda")
    run.attempt(env={"CUDA_VISIBLE_DEVICES": ""}).expect(2, "no GPU can be used")
    if DEVICE == "cuda":
        execute(mpirun(2, run.command()), env={"CUDA_VISIBLE_DEVICES": "0"}).expect(
            2, "1 visible GPU for 2 ranks"
        )


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fused_array_with_a_sharded_update_matches_the_cpu(ranks, network_run):
    flags = dict(lr=[0.01, 0.003, 1e200], clip_norm=[0, 1, 0], sync_batchnorm=True)
    reference = network_run(**flags, device="cpu", fusion="off").train()
    run = network_run(**flags, fusion="on", shard_update="on", steps_in_flight=2)
    run.train(ranks, GRAPHS, train_steps=9).train(ranks, GRAPHS)
    for member in (0, 1):
        assert_close(run.weights(member), reference.weights(member))
