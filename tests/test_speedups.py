"""What is there for speed changes no result."""

import json

import pytest
import torch
from torch import nn

import lockstep
from harness import assert_close, assert_identical, write_images

ADAM = dict(
    optimizer="adamw",
    momentum=None,
    lr=0.01,
    eps=1e-4,
    amsgrad=True,
    weight_decay=0.1,
    clip_norm=0.5,
    no_decay="*.bias",
)


@pytest.mark.parametrize("algorithm", ["hierarchical", "mpi"])
def test_a_sharded_update_matches_and_its_checkpoints_open_on_any_rank_count(algorithm, new_run):
    plain = new_run(**ADAM).train()
    run = new_run(**ADAM, shard_update="on", all_reduce_alg=algorithm, bucket_mb=0.02)
    run.attempt(3, train_steps=5).expect(0, "each updating a slice")
    run.train(2, train_steps=9, bucket_mb=16).train(2, train_steps=14, shard_update="off").train(4)
    assert_close(run.weights(), plain.weights())
    assert_close(run.optimizer_state(), plain.optimizer_state())


def test_a_sharded_update_resumes_bit_for_bit(new_run):
    flags = ADAM | dict(shard_update="on", dtype="float32", dropout=0.2)
    assert_identical(new_run(**flags).train(3, train_steps=9).train(3), new_run(**flags).train(3))


def test_the_depth_of_prefetching_changes_no_bit(new_run):
    shallow, deep = (new_run(crop_padding=1, prefetch_batches=depth).train() for depth in (1, 64))
    assert_identical(shallow, deep)


def test_without_room_in_shared_memory_ranks_use_messages_and_say_so(new_run, tmp_path):
    run = new_run()
    result = run.attempt(2, {"OMPI_MCA_osc_sm_backing_directory": tmp_path / "absent"}).expect(
        0, "2 ranks over MPI;"
    )
    assert result.err.count("exchange by messages") == 1
    shared = new_run()
    shared.attempt(2).expect(0, "MPI with shared memory")
    assert_identical(run, shared)


def test_an_imported_model_gets_our_kernels_and_one_switch_turns_them_off(new_run, tmp_path):
    write_images(tmp_path / "data", (16, 16, 3))
    layers = [
        nn.Conv2d(3, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(True),
    ]
    lockstep.export(
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10)),
        torch.randn(2, 3, 16, 16),
        tmp_path / "m.pt2",
    )
    flags = dict(
        model=tmp_path / "m.pt2", image_size=None, profile_step=2, profile_steps=1, profile_operators=True
    )
    ours, theirs = new_run(**flags).train(), new_run(**flags, own_kernels=False).train()
    assert_close(ours.weights(), theirs.weights())

    def library_calls(run):
        events = json.loads((run.folder / "profile-step-2.json").read_text())["traceEvents"]
        return sum(event["name"] == "aten::convolution" for event in events)

    assert (library_calls(ours), library_calls(theirs)) == (0, 2)
    flags = dict(model=tmp_path / "m.pt2", image_size=None, dtype="float32")
    assert_identical(new_run(**flags).train(train_steps=9).train(), new_run(**flags).train())
