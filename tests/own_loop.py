"""A script with a loop of its own, and the same training in plain PyTorch.

python own_loop.py JSON takes the Job's settings. Its entry `events` says what a rank does in a step, as in
{"raise": [1, 3]} for rank 1 in step 3.
"""

import copy
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lockstep

GLOBAL_BATCH, MICRO_BATCH, EPOCHS, RATE, CLIP = 12, 4, 3, 0.01, 0.5
SETTINGS = dict(
    global_batch_size=GLOBAL_BATCH, batch_size=MICRO_BATCH, epochs=EPOCHS, shuffle=False, log_steps=1
)


class Tally:
    def __init__(self):
        self.total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Game:
    """A student learns the labels and tries to please a critic, which has an optimizer of torch's."""

    def __init__(self, dropout=0.0):
        torch.manual_seed(0)
        x = torch.randn(41, 5, dtype=torch.float64)  # Each epoch ends with a batch that leaves ranks idle.
        self.data, self.tally = TensorDataset(x, x[:, :3].argmax(1)), Tally()
        layers = nn.Linear(5, 8, bias=False), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)
        self.student, self.critic = nn.Sequential(*layers).double(), nn.Linear(3, 1).double()

    def critic_loss(self, batch):
        return (self.critic(self.student(batch[0]).detach())[:, 0] - batch[1]).square().mean()

    def student_loss(self, batch):
        logits = self.student(batch[0])
        return F.cross_entropy(logits, batch[1]) + self.critic(logits).mean() / (1 + self.tally.total)

    def state(self):
        weights = nn.ModuleDict(dict(student=self.student, critic=self.critic)).state_dict()
        return copy.deepcopy(weights) | {"tally": torch.tensor(self.tally.total, dtype=torch.float64)}


def critic_optimizer(parameters):
    return torch.optim.RMSprop(parameters, RATE)


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def plain_state(steps=None):
    game = Game()
    student = torch.optim.Adam(game.student.parameters(), RATE)
    scheduler = schedule(critic := critic_optimizer(game.critic.parameters()))
    for number, batch in enumerate((list(DataLoader(game.data, GLOBAL_BATCH)) * EPOCHS)[:steps]):
        critic.zero_grad()
        (loss := game.critic_loss(batch)).backward()
        critic.step()
        scheduler.step()
        game.tally.total += loss.item()
        if number % 2 == 0:
            student.zero_grad()
            game.student_loss(batch).backward()
            nn.utils.clip_grad_norm_(game.student.parameters(), CLIP)
            student.step()
    return game.state()


def wait_for_ever():
    time.sleep(600)


def compute_for(seconds):
    """Calls operators without a pause, as generate does."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(50, 50) @ torch.ones(50, 50)


def main(events=None, dropout=0.0, **settings):
    game, job = Game(dropout), lockstep.Job(**SETTINGS | settings, device="cpu")
    student = job.learner(game.student, name="student", optimizer="adam", lr=RATE, clip_norm=CLIP)
    critic = job.learner(game.critic, name="critic", optimizer=critic_optimizer, lr_scheduler=schedule)
    job.keep(tally=game.tally)

    def happens(event):
        rank, number = (events or {}).get(event, (-1, -1))
        return rank in (job.rank, None) and number == step.number

    for step in job.steps(game.data):
        if happens("raise"):
            raise ValueError("no such luck")
        if happens("stall"):
            wait_for_ever()
        if happens("generate"):
            compute_for(2 * settings["collective_timeout"])
        if happens("signal"):
            os.kill(os.getpid(), signal.SIGTERM)
        if happens("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if happens("evaluate"):
            job.evaluate(game.data, game.student_loss)
        if "slow" in (events or {}):
            time.sleep(events["slow"] * Path(settings["model_dir"]).with_name("slow").exists())
        game.tally.total += step.update(critic, game.critic_loss)["loss"]
        if step.number % 2 == 0:
            step.update(student, game.student_loss)
        step.log(ranks=job.world_size)
        if happens("stop"):
            step.stop()
        if happens("break"):
            break

    def measure(batch):
        return {"hits": ((game.student(batch[0]).argmax(1) == batch[1]).sum(), len(batch[1]))}

    torch.save((game.state(), job.evaluate(game.data, measure)), f"{settings['model_dir']}-{job.rank}.pt")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
