"""The work that both sides do, and the ratios that the trainer aims at."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workload:
    model: str
    size: int
    channels: int
    classes: int
    batch: int  # per rank
    warmup: int
    steps: int  # timed; a multiple of warmup
    samples: int = 0  # in an IDX file; 0 is a pool of fake images
    bfloat16: bool = False
    variants: tuple[str, ...] = ("tuned", "compiled")
    targets: dict[str, float] = field(default_factory=dict)

    @property
    def stem(self) -> str:
        return "cifar" if self.size == 32 else "imagenet"


WORKLOADS = {
    "cpu": {
        "mnist": Workload(
            "mnist",
            28,
            1,
            10,
            128,
            40,
            400,
            60_000,
            variants=("usual", "tuned"),
            targets={"usual": 2.7, "tuned": 1.15},
        ),
        "resnet18": Workload("resnet18", 32, 3, 10, 32, 3, 9, 50_000, variants=("usual", "tuned")),
    },
    "cuda": {
        "mnist": Workload("mnist", 28, 1, 10, 128, 200, 2000, 60_000, targets={"tuned": 5.0}),
        "resnet18": Workload(
            "resnet18", 32, 3, 10, 128, 50, 500, 50_000, bfloat16=True, targets={"tuned": 1.5}
        ),
        "resnet50": Workload("resnet50", 224, 3, 1000, 128, 20, 100, bfloat16=True, targets={"tuned": 1.0}),
    },
}

LR = 0.01
MOMENTUM = 0.5
MEAN = 0.1307
STDDEV = 0.3081
