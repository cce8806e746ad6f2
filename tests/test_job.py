"""lockstep.Job: a loop of one's own, beside plain PyTorch, and through stops and faults."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

import own_loop
from harness import DEVICE, Job, Run, assert_close, execute, mpirun, wait_for
from own_loop import plain_state

HERE = Path(__file__).parent
VARIABLES = {"PYTHONPATH": f"{HERE.parent / 'python'}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")}
STEPS = 12


class Script(Run):
    def command(self, ranks=1, launcher=None, **settings):
        script = [sys.executable, own_loop.__file__, json.dumps(settings | {"model_dir": str(self.folder)})]
        if launcher:
            return [*launcher, *script]
        return script if ranks == 1 else ["trainrun", "-np", ranks, "--oversubscribe", *script]

    def attempt(self, ranks=1, **settings):
        return execute(self.command(ranks, **settings), env=VARIABLES)

    def result(self, rank=0):
        return torch.load(f"{self.folder}-{rank}.pt")

    def last_checkpoint(self):
        return int(self.checkpoints()[-1].name.removeprefix("step-"))

    def finishes_rightly(self, ranks=1, **settings):
        self.attempt(ranks, **settings).expect(0)
        assert_close(self.result()[0], plain_state())


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path / "run")


def test_three_ranks_equal_a_plain_loop_and_log_it(script):
    script.finishes_rightly(launcher=mpirun(3, []), shard_update="on", events={"evaluate": [None, 5]})
    game = own_loop.Game()
    game.student.load_state_dict({k[8:]: v for k, v in plain_state().items() if k.startswith("student.")})
    hits = (game.student(game.data.tensors[0]).argmax(1) == game.data.tensors[1]).double().mean().item()
    for rank in range(3):
        assert_close(script.result(rank)[0], script.result()[0], 0)
        assert script.result(rank)[1] == {"hits": pytest.approx(hits)}
    assert script.column("ranks") == [3] * STEPS
    assert sum(script.column("critic_loss")) == pytest.approx(plain_state()["tally"].item())
    assert script.column("step", "eval") == [6, STEPS]
    assert_close(script.weights(), {k: v for k, v in plain_state().items() if k != "tally"})
    execute(["trainrun", "report", script.folder]).expect(0)
    assert "critic_loss" in (script.folder / "report.html").read_text()


def test_a_run_goes_on_after_a_signal_and_a_break_on_other_rank_counts(script):
    script.attempt(2, events={"signal": [1, 2]}).expect(75)
    assert not Path(f"{script.folder}-0.pt").exists()
    script.attempt(1, events={"break": [0, 6]}).expect(0)
    assert script.last_checkpoint() == 7
    script.finishes_rightly(2)
    assert script.column("step") == list(range(1, STEPS + 1))


def test_one_ranks_stop_ends_the_run_for_good(script):
    for ranks in (2, 1):
        script.attempt(ranks, events={"stop": [1, 4]}).expect(0)
        assert_close(script.result()[0], plain_state(5))


def test_virtual_ranks_give_the_same_bits_on_any_count(script, tmp_path):
    settings, whole = dict(virtual_ranks=3, dropout=0.3), Script(tmp_path / "whole")
    whole.attempt(1, **settings).expect(0)
    script.attempt(2, events={"break": [None, 4]}, **settings).expect(0)
    script.attempt(3, **settings).expect(0)
    assert_close(script.result()[0], whole.result()[0], 0)
    assert not torch.equal(whole.result()[0]["tally"], plain_state()["tally"])


def test_an_exception_gives_its_rank_step_and_traceback_and_loses_no_step(script):
    result = script.attempt(2, events={"raise": [1, 3]}).expect(
        1, "rank 1", "step 3", "ValueError: no such luck"
    )
    assert 'raise ValueError("no such luck")' in result.err
    assert script.last_checkpoint() == 3
    script.finishes_rightly()


def test_survivors_save_when_a_rank_is_killed(script):
    assert script.attempt(2, events={"die": [0, 5]}).code != 0
    assert script.last_checkpoint() in (4, 5)  # The survivor may not have heard that step 5 has ended.
    script.finishes_rightly()


def test_a_stall_gives_the_python_stack_but_long_work_is_no_stall(script):
    events = {"generate": [1, 1], "stall": [1, 3]}
    result = script.attempt(2, collective_timeout=3, events=events).expect(69, "rank 1", "step 3")
    assert "in wait_for_ever" in result.err


def test_ranks_that_make_different_calls_are_named_at_once(script):
    result = script.attempt(2, collective_timeout=600, events={"evaluate": [1, 2]})
    result.expect(2, "rank 1", "an evaluation", "step.update(critic)")


def test_a_job_is_resized_between_two_steps(script, tmp_path):
    (hosts := tmp_path / "hosts").write_text("localhost:2")
    (tmp_path / "slow").touch()
    launcher = ["trainrun", "-np", 2, "--min-np", 1, "--hostfile", hosts]
    with Job(script.command(launcher=launcher, events={"slow": 1}), VARIABLES) as job:
        wait_for(lambda: script.lines("train"))
        hosts.write_text("localhost:1")
        wait_for(lambda: 1 in script.column("ranks"))
        (tmp_path / "slow").unlink()
        job.finish().expect(0)
    assert script.column("ranks")[0] == 2
    assert_close(script.result()[0], plain_state())


COUPLED = """
import copy, sys, torch, torch.distributed as dist, torch.nn.functional as F, lockstep

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
x, first = torch.randn(9, 4), torch.nn.Linear(4, 3)
contrast = lambda z: F.cross_entropy(z @ z.T, torch.arange(len(z), device=z.device))
expected = copy.deepcopy(first)
for _ in range(3):
    expected.zero_grad()
    contrast(expected(x)).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()

for way in ("loss", "all_gather", "batches"):
    settings = dict(global_batch_size=9, batch_size=5, epochs=3, shuffle=False, device=sys.argv[1])
    job = lockstep.Job(model_dir=way, **settings)
    learner = job.learner(model := copy.deepcopy(first), lr=0.1)
    for step in job.steps(x):
        if way == "loss":
            step.update(learner, model, loss=contrast)
        elif way == "all_gather":
            step.update(learner, lambda batch: contrast(lockstep.all_gather(model(batch))))
        else:
            pairs = [pair for batch in step.batches for pair in batch.split(2)]
            step.update(learner, model, loss=contrast, batches=pairs)
    torch.testing.assert_close(model.cpu().state_dict(), expected.state_dict(), rtol=0, atol=1e-8)

teacher, plain = torch.nn.BatchNorm1d(4).to(job.device), torch.nn.BatchNorm1d(4)
job = lockstep.Job(model_dir="teacher", **settings)
learner = job.learner(model)
job.keep(teacher=teacher)

for step in job.steps(x):
    step.update(learner, lambda batch: model(teacher(batch).detach()).mean())
    plain(x[:5]), plain(x[5:])
torch.testing.assert_close(teacher.cpu().state_dict(), plain.state_dict(), rtol=0, atol=1e-8)

assert (dist.get_rank(), dist.get_world_size()) == (job.rank, 3)
dist.all_reduce(total := torch.tensor([job.rank + 1], device=job.device))
dist.all_gather_object(names := [None] * 3, f"rank {job.rank}")
assert (total.item(), names) == (6, ["rank 0", "rank 1", "rank 2"])
"""


def test_a_loss_over_the_whole_batch_and_torch_distributed(tmp_path):
    """The third rank has no micro-batch."""
    command = mpirun(3, [sys.executable, "-c", COUPLED, DEVICE], gpu=DEVICE == "cuda")
    execute(command, env=VARIABLES, cwd=tmp_path).expect(0)


WRONG_CALLS = """
import pytest, torch, lockstep

def refused(words):
    return pytest.raises(lockstep.TrainingError, match=words)

with refused("did you mean --epochs"):
    lockstep.Job(epohcs=1)
with refused("only fit trains"):
    lockstep.Job(lr=[0.1, 0.2])
with refused("a setting of fit"):
    lockstep.Job(early_stopping_patience=1)
job, model, data = lockstep.Job(epochs=1, device="cpu"), torch.nn.Linear(2, 1), torch.ones(4, 2)
with refused("needs a learner"):
    job.steps(data)
with refused("a setting of the whole run"):
    job.learner(model, epochs=2)
learner = job.learner(model)
with refused("ReduceLROnPlateau yourself"):
    job.learner(model, optimizer=torch.optim.Adam, lr_scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau)
with refused("share a parameter"):
    job.learner(torch.nn.Sequential(model))
for step in job.steps(data):
    with refused("must come before steps"):
        job.keep(model=model)
    with refused(r"what job.learner\\(\\) has returned"):
        step.update(model, model)
    with refused("takes numbers"):
        step.log(text="hello")
    step.update(learner, lambda batch: model(batch).mean())
with refused("has ended"):
    step.log(late=1)


class Rows(list):
    state_dict = list.copy

    def load_state_dict(self, state):
        self[:] = state


def uneven(batch):
    rows.append(len(batch[0]))
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1]) + model.weight.sum()


job = lockstep.Job(model_dir="twice", global_batch_size=4, batch_size=2, epochs=1, shuffle=False)
learner = job.learner(model := torch.nn.Linear(2, 2))
job.keep(rows=(rows := Rows()))
for step in job.steps(list(zip(data, [0, -100, 1, 1]))):
    step.update(learner, uneven)
assert rows == [2, 2]
"""


def test_wrong_calls_are_refused_and_a_repeated_forward_counts_once(tmp_path):
    execute([sys.executable, "-c", WRONG_CALLS], env=VARIABLES, cwd=tmp_path).expect(0)


UNKEPT = """
import copy, sys, torch, lockstep
from torch import nn

def train(steps, update):
    torch.manual_seed(0)
    model = nn.Linear(2, 1).double()
    teacher = nn.Sequential(copy.deepcopy(model), nn.BatchNorm1d(1).double()).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    target = copy.deepcopy(model)
    scheduler, total = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5), 0

    def forward(batch):
        nonlocal total
        loss = (model(batch) - teacher(batch) - target(batch).detach()).square().mean()
        total += loss.detach()
        return loss

    for step in steps(model, optimizer):
        update(step, forward, optimizer)
        teacher[0].weight.data.lerp_(model.weight.data, 0.3)
        scheduler.step()
        if scheduler.last_epoch % 3 == 0:
            target = copy.deepcopy(model)
    return nn.ModuleList([model, teacher]).state_dict()

def plain_update(batch, forward, optimizer):
    optimizer.zero_grad()
    sum(forward(part) / 2 for part in batch.split(3)).backward()
    optimizer.step()

def steps_of_job(model, optimizer):
    global learner
    job = lockstep.Job(
        model_dir="run", global_batch_size=6, batch_size=3, train_steps=last, shuffle=False, device="cpu"
    )
    learner = job.learner(model, optimizer=optimizer)
    return job.steps(data)

last, data = int(sys.argv[1]), torch.arange(96).double().sin().view(48, 2)
ours = train(steps_of_job, lambda step, forward, _: step.update(learner, forward))
torch.testing.assert_close(ours, train(lambda *_: data.split(6)[:last], plain_update), rtol=0, atol=1e-8)
"""


def test_a_teacher_and_a_scheduler_that_the_job_was_not_given_resume_too(tmp_path):
    for ranks, last in ((2, 4), (3, 8)):
        command = ["trainrun", "-np", ranks, "--oversubscribe", sys.executable, "-c", UNKEPT, last]
        execute(command, env=VARIABLES, cwd=tmp_path).expect(0)


CARRIED = """
import torch, lockstep

def forward(batch):
    global hidden
    hidden = cell(batch, hidden.detach())
    return hidden.square().mean()

job, cell = lockstep.Job(global_batch_size=4, batch_size=2, device="cpu"), torch.nn.GRUCell(2, 2)
learner, hidden = job.learner(cell), torch.zeros(2, 2)
for step in job.steps(torch.ones(8, 2)):
    step.update(learner, forward)
"""


def test_a_variable_that_forward_carries_between_ranks_is_refused(tmp_path):
    command = ["trainrun", "-np", 2, "--oversubscribe", sys.executable, "-c", CARRIED]
    execute(command, env=VARIABLES, cwd=tmp_path).expect(2, "depends on forward.hidden", "job.keep()")


JOINED = """
import pytest, torch, lockstep

def fit(seed, **settings):
    torch.manual_seed(seed)
    model = torch.nn.Linear(2, 2)
    lockstep.fit(model, data, **dict(model_dir="run", epochs=1, batch_size=2, device="cpu") | settings)
    return model

data = [(torch.ones(2) * index, index % 2) for index in range(4)]
trained = fit(0)
assert torch.equal(fit(0).weight, trained.weight)
with pytest.raises(lockstep.TrainingError, match="holds another run"):
    fit(1)
assert torch.equal(fit(1, allow_change="weights").weight, trained.weight)
assert lockstep.predict(trained, data).shape == (4, 2)
loss = torch.nn.CrossEntropyLoss(torch.ones(2))
assert fit(0, model_dir="wide", loss=loss, dtype="float64").weight.dtype == torch.float64
fit(0, model_dir="smooth", loss=torch.nn.CrossEntropyLoss(), label_smoothing=0.1)
"""


def test_fit_joins_a_launchers_job_and_gives_no_other_model_its_result(tmp_path):
    result = execute(mpirun(2, [sys.executable, "-c", JOINED]), env=VARIABLES, cwd=tmp_path)
    assert result.code == 2, result.err
    assert "label_smoothing has no effect" in result.errors[0]
