"""The work that both sides do, and the ratios that the trainer aims at."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workload:
    model: str
    size: int  # an image's side
    channels: int
    classes: int
    batch: int  # per rank
    warmup: int
    steps: int  # timed; a multiple of warmup
    samples: int  # in an IDX file
    bfloat16: bool = False
    adam: bool = False
    variants: tuple[str, ...] = ("tuned", "compiled")
    # "hand-tuned" is the faster of tuned and compiled.
    targets: dict[str, float] = field(default_factory=dict)

    @property
    def stem(self) -> str:
        return "cifar" if self.size == 32 else "imagenet"


ALL = ("usual", "tuned", "compiled")
WORKLOADS = {
    "cpu": {
        "mnist": Workload(
            "mnist", 28, 1, 10, 128, 80, 800, 60_000, variants=ALL, targets={"usual": 2.7, "hand-tuned": 2.0}
        ),
        "resnet18": Workload("resnet18", 32, 3, 10, 32, 3, 9, 50_000, targets={"hand-tuned": 1.4}),
        "mlp": Workload("mlp", 28, 1, 10, 32, 10, 40, 60_000, adam=True, targets={"hand-tuned": 1.5}),
    },
    "cuda": {
        "mnist": Workload("mnist", 28, 1, 10, 128, 100, 900, 60_000, targets={"hand-tuned": 3.0}),
        "resnet18": Workload(
            "resnet18", 32, 3, 10, 128, 20, 200, 50_000, bfloat16=True, targets={"hand-tuned": 1.5}
        ),
    },
}

HIDDEN_SIZES = (4096, 4096)  # of the MLP: 20 million weights
LR = 0.01
ADAM_LR = 1e-4
MOMENTUM = 0.5
MEAN = 0.1307
STDDEV = 0.3081
