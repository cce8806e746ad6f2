"""A small data set, the flags and the PyTorch twin of each task."""

import random

import numpy as np

import task_models
from bench import shapes
from harness import Run, write_images

COMMON = dict(global_batch_size=7, train_steps=5, log_steps=1, dtype="float64", optimizer="sgd", lr=0.01,
              momentum=0.9, clip_norm=0, weight_decay=0, warmup_steps=0, device="cpu")  # fmt: skip
WORDS = ["the", "café", "cat", "Zoë", "sat", "on", "mat", "naïve", "42", ".", "runs", "quickly"]
TEXT = dict(width=8, feed_forward_size=12, num_layers=2, num_heads=2, sequence_length=6, dropout=0)


def sentences(count, seed, longest=5):
    rng = random.Random(seed)
    return [rng.choices(WORDS, k=rng.randint(1, longest)) for _ in range(count)]


def write_text(folder):
    folder.mkdir()
    for split, count in (("train", 33), ("valid", 20)):
        lines = [" ".join(words) for words in sentences(count, count)]
        (folder / f"wiki.{split}.tokens").write_text("\n".join(lines) + "\n")


def write_conll(folder):
    """A word, one of three tags, and a BIO tag."""
    folder.mkdir()
    for split, count in (("train", 19), ("dev", 11)):
        rows = (
            "".join(
                f"{word} {'ABC'[len(word) % 3]} {('O', 'B-X', 'I-X')[WORDS.index(word) % 3]}\n"
                for word in words
            )
            for words in sentences(count, count)
        )
        (folder / f"{split}.txt").write_text("\n".join(rows))


def write_video(folder):
    shapes.write_clips(folder / "train", 19, frames=4, side=16)
    shapes.write_clips(folder / "val", 8, frames=4, side=16)


def write_two_tasks(folder):
    write_images(folder / "digits", train=19, test=9)
    random_numbers = np.random.default_rng(1)
    (folder / "halves").mkdir()
    for split, count in (("train", 11), ("test", 6)):
        np.save(
            folder / f"halves/x_{split}.npy", random_numbers.integers(256, size=(count, 6, 6), dtype=np.uint8)
        )
        np.save(folder / f"halves/y_{split}.npy", np.arange(count) % 2)


def tagger(sizes, crf):
    features = ("word", "last_three", "last_two", "pattern")
    vocabularies = {name: sizes[f"embeddings.{name}.weight"] for name in features}
    return task_models.Tagger(vocabularies, {"column2": 3, "column3": 3}, 8, crf)


def multitask(weights):
    return lambda _: task_models.Multitask([36, 9, 8], {"digits": 10, "halves": 2}, weights)


TAGGER = dict(experiment="tagger", width=8, dropout=0, tag_columns=[2, 3])
POINTS = dict(num_points=12, feature_transform=True, lr=1e-5, train_steps=4)
MULTITASK = dict(
    experiment="multitask", model="mlp", hidden_sizes=9, width=8, image_size=6, task_weights=[1, 2]
)

# The data's writer, the flags, and the twin, given the first dimension of each of the trainer's tensors.
CASES = {
    "transformer": (
        write_text,
        dict(experiment="transformer", **TEXT),
        lambda sizes: task_models.Transformer(sizes["decoder.bias"], 8, 12, 0),
    ),
    "bert": (
        write_text,
        dict(experiment="bert", mask_fraction=0.4, **TEXT),
        lambda sizes: task_models.Bert(sizes["decoder.bias"], 6, 8, 12),
    ),
    "dcgan": (
        lambda folder: write_images(folder, (16, 16), train=19, test=9),
        dict(experiment="dcgan", image_size=16, latent_size=5, generator_width=4, discriminator_width=4),
        lambda _: task_models.Gan(5, 4),
    ),
    "pointnet_cls": (
        lambda folder: shapes.write_modelnet(folder, 19, 6),
        dict(experiment="pointnet_cls", dropout=0, **POINTS),
        lambda _: task_models.PointNetClassifier(3),
    ),
    "pointnet_seg": (
        lambda folder: shapes.write_shapenet(folder, 19, 6, points=30),
        dict(experiment="pointnet_seg", **POINTS),
        lambda _: task_models.PointNetSegmenter(5),
    ),
    "tagger": (write_conll, TAGGER, lambda sizes: tagger(sizes, crf=False)),
    "tagger_crf": (write_conll, TAGGER | dict(use_crf=True), lambda sizes: tagger(sizes, crf=True)),
    "video": (
        write_video,
        dict(
            experiment="video", image_size=16, width=8, blocks=list(task_models.AssembleNet.BLOCKS), flip=True
        ),
        lambda _: task_models.AssembleNet(8, 4),
    ),
    "multitask": (write_two_tasks, MULTITASK | dict(task_sampler="annealed"), multitask([1, 1])),
    "multitask_joint": (write_two_tasks, MULTITASK | dict(task_sampler="joint"), multitask([1, 2])),
}


class Case:
    """Writes the data, and makes runs on it."""

    def __init__(self, name, folder):
        write, self.options, self.make_twin = CASES[name]
        self.folder, self.data, self.runs = folder, folder / "data", 0
        write(self.data)

    def run(self, **changes):
        self.runs += 1
        return Run(
            self.folder / f"run{self.runs}", **COMMON | self.options | {"datadir": self.data} | changes
        )

    def twin(self, run):
        return self.make_twin(
            {name: len(tensor) for name, tensor in run.weights().items() if tensor.dim()}
        ).double()
