"""A Wasserstein GAN with a gradient penalty, which learns points on a ring.

Run it with python gan.py, or on several ranks with trainrun -np 2 python gan.py.
"""

import torch
from torch import nn

import lockstep

NOISE, RADIUS, CRITIC_STEPS = 4, 2.0, 3


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


torch.manual_seed(0)
ring = RADIUS * nn.functional.normalize(torch.randn(4096, 2))
generator, critic = mlp(NOISE, 2), mlp(2, 1)

job = lockstep.Job(model_dir="runs/gan", global_batch_size=128, batch_size=64, train_steps=900, log_steps=100)
g = job.learner(
    generator, name="generator", optimizer=lambda weights: torch.optim.Adam(weights, 1e-3, (0.5, 0.9))
)
d = job.learner(critic, name="critic", optimizer=lambda weights: torch.optim.Adam(weights, 3e-3, (0.5, 0.9)))


def generate(count: int) -> torch.Tensor:
    return generator(torch.randn(count, NOISE, device=job.device))


def critic_loss(real: torch.Tensor) -> dict[str, torch.Tensor]:
    fake = generate(len(real)).detach()
    between = real.lerp(fake, torch.rand_like(real[:, :1])).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    return {"loss": critic(fake).mean() - critic(real).mean() + 0.1 * penalty, "penalty": penalty}


def generator_loss(real: torch.Tensor) -> torch.Tensor:
    return -critic(generate(len(real))).mean()


for step in job.steps(ring):
    step.update(d, critic_loss)
    if step.number % CRITIC_STEPS == 0:
        step.update(g, generator_loss)

scores = job.evaluate(ring, lambda real: {"error": (generate(len(real)).norm(dim=1) - RADIUS).abs().mean()})
if job.rank == 0:
    print("mean distance from the ring", scores["error"])
