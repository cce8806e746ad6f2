import numpy as np
import pytest

from bench.idx import write_split
from harness import assert_close

POISON = {"TEST_POISON": 1.0}


@pytest.fixture
def poisoned_run(new_run, data, tmp_path):
    """Sample 44 is rank 1's in step 3."""
    images, labels = data
    images[:, 0, 0] = np.where(np.arange(101) == 44, 255, 0)
    write_split(tmp_path / "data", "train", images, labels)
    return lambda **options: new_run(
        **dict(model="normalised_mlp", shuffle=False, train_steps=6, mode="train") | options
    )


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_nan_on_one_rank_is_named_and_reaches_no_checkpoint(in_flight, poisoned_run):
    run = poisoned_run(checkpoint_interval=2, steps_in_flight=in_flight)
    run.attempt(2, POISON).expect(3, "rank 1 on", "step 3", "not finite")
    assert run.column("step") == [1, 2]
    assert_close(run.weights(), poisoned_run(train_steps=2).train(2).weights(), 0)


@pytest.mark.parametrize("interval", [0, 2])
def test_a_rollback_goes_on_past_the_batch(interval, poisoned_run, data, tmp_path):
    run = poisoned_run(recovery_max_trials=1, checkpoint_interval=interval, steps_in_flight=2)
    run.attempt(2, POISON).expect(0, f"rolling back to step {interval}")
    assert run.column("step") == [1, 2, 4, 5, 6]
    write_split(tmp_path / "without", "train", *(np.delete(array, slice(32, 48), 0) for array in data))
    assert_close(
        run.weights(), poisoned_run(datadir=tmp_path / "without", train_steps=5).train(2).weights(), 0
    )
    run.attempt(2, POISON, train_steps=12).expect(3, "step 10")


def test_a_loss_over_the_bound_is_divergence(new_run):
    new_run(loss_upper_bound=1).attempt(2).expect(3, "step 1", "--loss_upper_bound")


def test_a_drifting_replica_stops_the_job(new_run):
    run = new_run(checksum_interval=3)
    run.attempt(3, {"TEST_DRIFT": 0}).expect(1, "rank 0 on", "step 6", "drifted")
    assert run.checkpoints() == []


def test_one_value_per_batch_norm_channel_is_refused_at_start_up(new_run):
    run = new_run(model="normalised_mlp")
    run.attempt(3).expect(2, "'bn'", "--drop_last", "--sync_batchnorm")
    assert run.lines("train") == []
    run.train(3, sync_batchnorm=True)
    assert_close(run.weights(), new_run(model="normalised_mlp").train().weights())
