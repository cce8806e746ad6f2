"""A small denoising diffusion model of 8x8 digits (Alpaydin and Kaynak). Writes digits.png."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torchvision.utils import save_image

import lockstep

STEPS = 100
BETAS = torch.linspace(1e-3, 0.1, STEPS)


class Diffusion(nn.Module):
    """It draws its own noise and returns its own loss, so a sample is just an image."""

    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Embedding(STEPS, 32)
        self.net = nn.Sequential(
            nn.Linear(96, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, 64)
        )
        self.register_buffer("kept", (1 - BETAS).cumprod(0)[:, None])

    def noise_in(self, noisy: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        return self.net(torch.cat([noisy, self.time(step)], 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        step, noise = torch.randint(STEPS, images.shape[:1], device=images.device), torch.randn_like(images)
        noisy = self.kept[step].sqrt() * images + (1 - self.kept[step]).sqrt() * noise
        return nn.functional.mse_loss(self.noise_in(noisy, step), noise)

    def sample(self, count: int) -> torch.Tensor:
        images = torch.randn(count, 64)
        for step in reversed(range(STEPS)):
            beta, noise = BETAS[step], self.noise_in(images, torch.full([count], step))
            images = (images - beta / (1 - self.kept[step]).sqrt() * noise) / (1 - beta).sqrt()
            images += (step > 0) * beta.sqrt() * torch.randn_like(images)
        return images


digits = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1
model = Diffusion()
run = lockstep.fit(
    model,
    digits,
    validation_fraction=0.1,
    nproc=2,
    optimizer="adam",
    lr=2e-3,
    ema_decay=0.99,
    batch_size=64,
    epochs=60,
    log_steps=200,
)
with torch.no_grad():
    save_image(model.sample(64).view(64, 1, 8, 8), "digits.png", normalize=True, value_range=(-1, 1))
print("loss", run.metrics["loss"])
