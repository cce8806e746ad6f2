"""A run folder on a file system that lacks locks, fails in passing, or loses it."""

import shutil

from harness import assert_identical, wait_for
from on_disk import put_shard, shard_members


def test_a_file_system_without_locks(new_run):
    new_run().attempt(env={"TEST_NO_FLOCK": 1}).expect(0, "going on without the lock")


def test_a_read_error_does_not_condemn_a_checkpoint(new_run):
    run = new_run().train(train_steps=10)
    before = run.checkpoints()
    run.attempt(env={"TEST_READ_ERRORS": 1000}).expect(1, "Input/output error", "nothing was changed")
    assert run.checkpoints() == before
    run.attempt(env={"TEST_READ_ERRORS": 2}).expect(0, "step 10")
    assert_identical(run, new_run().train())


def test_a_checkpoint_that_cannot_be_removed_goes_later(new_run):
    run = new_run(checkpoint_interval=2, max_to_keep=1).train(train_steps=2)
    obstacle = run.folder / "checkpoints/.pruned"
    obstacle.touch()
    run.attempt(train_steps=6).expect(0, "an old checkpoint stays for now")
    assert len(run.checkpoints()) == 3
    obstacle.unlink()
    assert [path.name for path in (run.train().folder / "checkpoints").iterdir()] == ["step-00000020"]


def test_a_job_whose_folder_was_deleted_leaves_the_next_job_alone(new_run):
    run = new_run(mode="train")
    slow = dict(train_steps=10_000, checkpoint_interval=5, lr=0.001)
    with run.start(2, {"TEST_SLEEP": 0.02}, **slow) as old:
        wait_for(run.checkpoints)
        with old.suspended():
            shutil.rmtree(run.folder)
            run.train()
        old.finish().expect(2, "has been deleted, moved, or taken by another trainer")
    assert_identical(run, new_run(mode="train").train())
    assert run.column("step") == list(range(1, 21))


def test_the_cache_does_without_a_home_folder(new_run, tmp_path):
    put_shard(tmp_path / "set/train.tar", shard_members())
    (tmp_path / "scratch").mkdir()
    variables = {"XDG_CACHE_HOME": tmp_path / "set/train.tar/cache", "TMPDIR": tmp_path / "scratch"}
    new_run(datadir=tmp_path / "set", mode="train").train(env=variables)
    assert len(list(tmp_path.glob("scratch/lockstep-*/*.index"))) == 1
