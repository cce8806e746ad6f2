import functools
import gzip
import http.server
import ssl
import threading

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from bench.idx import write_split
from harness import FASHION_MNIST, Run, execute, to_pixels, write_images


def ids_seen(read, ranks):
    return [to_pixels(read("train-inputs", rank, 36))[:, -1].tolist() for rank in range(ranks)]


def test_each_sample_is_trained_once_an_epoch_in_an_order_free_of_the_rank_count(new_run, tmp_path):
    write_images(tmp_path / "data", train=33)
    (alone,) = ids_seen(new_run(train_steps=6).record(), 1)
    assert sorted(alone[:33]) == sorted(alone[33:]) == list(range(33))
    assert alone[:33] != alone[33:]
    assert alone != ids_seen(new_run(train_steps=6, seed=2).record(), 1)[0]
    batches = torch.tensor(alone).split([16, 16, 1] * 2)
    expected = [torch.cat([batch.tensor_split(4)[rank] for batch in batches]).tolist() for rank in range(4)]
    assert ids_seen(new_run(train_steps=6, num_workers=3).record(4), 4) == expected


def test_drop_last_drops_only_the_short_batch(new_run):
    run = new_run(train_steps=0, epochs=2, drop_last=True, shuffle=False)
    assert ids_seen(run.record(), 1) == [list(range(96)) * 2]


def test_augmentation_depends_on_seed_epoch_and_sample_alone(new_run, tmp_path):
    image = np.arange(1, 37, dtype=np.uint8).reshape(6, 6)
    write_split(tmp_path / "data", "train", np.stack([image] * 64), np.zeros(64))
    flags = dict(crop_padding=2, flip=True, global_batch_size=64, train_steps=2, mode="train")
    alone = to_pixels(new_run(**flags, num_workers=0).record()("train-inputs", 0, 36)).view(2, 64, 36)
    read = new_run(**flags, num_workers=3).record(2)
    assert torch.equal(
        torch.cat([to_pixels(read("train-inputs", rank, 36)).view(2, 32, 36) for rank in (0, 1)], 1), alone
    )
    assert not torch.equal(alone[0], alone[1])

    crops = [np.pad(image, 2)[y : y + 6, x : x + 6] for y in range(5) for x in range(5)]
    possible = {tuple(crop[:, ::side].flat) for crop in crops for side in (1, -1)}
    seen = {tuple(row) for row in alone.view(-1, 36).tolist()}
    assert seen <= possible
    assert len(seen) > 40
    plain = to_pixels(new_run(**flags, augment=False).record()("train-inputs", 0, 36))
    assert (plain == torch.arange(1, 37)).all()


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_evaluation_counts_each_sample_once(ranks, new_run):
    run = new_run().train().train(ranks, mode="eval", batch_size=25)
    during, again = run.lines("eval")[-2:]
    assert (again["step"], again["count"], again["correct"]) == (20, 101, during["correct"])
    assert again["loss"] == pytest.approx(during["loss"], abs=1e-12)


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_binaries(classes, new_run, tmp_path):
    planes = np.random.default_rng(0).integers(256, size=(10, 3072), dtype=np.uint8)
    labels = np.arange(classes - 10, classes, dtype=np.uint8)[:, None]
    folder = tmp_path / "cifar" / ("cifar-10-batches-bin" if classes == 10 else "cifar-100-binary")
    folder.mkdir(parents=True)
    records = np.hstack([labels, planes] if classes == 10 else [labels * 0, labels, planes])
    names = [f"data_batch_{i}.bin" for i in range(1, 6)] if classes == 10 else ["train.bin"]
    for name, part in zip(names, np.split(records, len(names)), strict=True):
        part.tofile(folder / name)
    run = new_run(
        datadir=folder.parent, image_size=32, channels=3, shuffle=False, train_steps=1, mode="train"
    )
    read = run.record()
    assert np.array_equal(to_pixels(read("train-inputs", 0, 3072)), planes)
    loss = torch.nn.functional.cross_entropy(
        read("train-outputs", 0, classes), torch.from_numpy(labels[:, 0]).long()
    )
    assert run.column("loss") == pytest.approx([loss.item()])

    (folder / names[-1]).write_bytes(records.tobytes()[:4000])
    run.attempt(2).expect(2, names[-1], "truncated")


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        for name, size in [
            ("b/2.JPG", (48, 48)),
            ("b/10.jpeg", (24, 24)),
            ("a/deep/x.jpg", (12, 12)),
            ("a/z.jpg", (96, 48)),
        ]:
            path = tmp_path / "photos" / split / name
            path.parent.mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(random.integers(256, size=(9, 9, 3), dtype=np.uint8)).resize(size)
            image.convert("L" if name == "b/10.jpeg" else "RGB").save(path, "JPEG")
    return tmp_path / "photos"


@pytest.mark.parametrize("channels", [1, 3])
def test_class_folders_read_as_torchvision_reads_them(channels, photos, new_run):
    steps = [transforms.Grayscale()] * (channels == 1) + [
        transforms.Resize(24),
        transforms.CenterCrop(24),
        transforms.PILToTensor(),
    ]
    images, labels = zip(
        *torchvision.datasets.ImageFolder(photos / "train", transforms.Compose(steps)), strict=True
    )
    (photos / "train/.ipynb_checkpoints").mkdir()
    for clutter in (".DS_Store", "a/._z.jpg", "a/notes.txt"):
        (photos / "train" / clutter).write_text("clutter")
    run = new_run(datadir=photos, image_size=24, channels=channels, shuffle=False, train_steps=1)
    read = run.record()
    assert (
        to_pixels(read("train-inputs", 0, channels * 24 * 24)) - torch.stack(images).flatten(1)
    ).abs().max() <= 1
    loss = torch.nn.functional.cross_entropy(read("train-outputs", 0, 2), torch.tensor(labels))
    assert run.column("loss") == pytest.approx([loss.item()])


@pytest.mark.parametrize("keep", [0, 700])
def test_a_damaged_jpeg_is_named_by_the_rank_that_meets_it(keep, photos, new_run):
    path = photos / "train/b/2.JPG"
    path.write_bytes(path.read_bytes()[:keep])
    new_run(datadir=photos, shuffle=False).attempt(2).expect(2, "rank 1", path)


def test_an_unknown_validation_class_is_refused(photos, new_run):
    (photos / "val/b").rename(photos / "val/c")
    new_run(datadir=photos).attempt().expect(2, "val/c", "training set")


IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (LABELS, None, "is missing"),
        (IMAGES, lambda data: data[:-1], "truncated"),
        (IMAGES, lambda data: b"", "truncated"),
        (IMAGES, lambda data: data + b"x", "longer than"),
        (IMAGES, lambda data: gzip.compress(data)[:-4], "truncated"),
        (IMAGES, lambda data: gzip.compress(data)[:-8] + bytes(8), "damaged"),
        (IMAGES, lambda data: b"<html>404</html>", "not an IDX file"),
        (IMAGES, lambda data: data[:8] + b"\0\0\xff\xff" * 2, "truncated"),
        (LABELS, lambda data: data[:7] + b"\x64" + data[8:-1], "100 labels"),
        (LABELS, lambda data: data[:-1] + b"\x63", "label 99"),
    ],
)
def test_a_bad_idx_file_gives_one_line(name, change, words, new_run, tmp_path):
    path = tmp_path / "data" / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    run = new_run()
    run.attempt(2).expect(2, name, words)
    assert not run.folder.exists()


def test_a_missing_or_empty_folder_gives_one_line(new_run, tmp_path):
    new_run(datadir=tmp_path / "none").attempt(2).expect(2, "none does not exist", "--download")
    new_run(datadir=tmp_path).attempt().expect(2, "holds no data set")


@pytest.fixture
def serve():
    """Serves a folder on loopback. Returns its address and the list of paths asked for."""
    servers = []

    def start(folder, failures=0, certificate=None):
        asked = []

        class Handler(http.server.SimpleHTTPRequestHandler):
            def do_GET(self):
                self.send_error(503) if len(asked) < failures else super().do_GET()

            def log_request(self, *_):
                asked.append(self.path)

        server = http.server.ThreadingHTTPServer(
            ("127.0.0.1", 0), functools.partial(Handler, directory=folder)
        )
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        servers.append(server)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}", asked

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_download_fetches_each_published_file_once(serve, unless, tmp_path):
    unless(FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    url, asked = serve(FASHION_MNIST)
    run = Run(
        tmp_path / "run",
        dataset="fashion_mnist",
        download=True,
        download_url=url,
        datadir=tmp_path / "d",
        train_steps=1,
    )
    run.train(3).train(2, train_steps=2)
    assert len(asked) == len(set(asked)) == 4
    assert run.column("count", "eval") == [10_000] * 2


def test_download_tries_again_and_trusts_the_certificates_of_the_environment(serve, unless, tmp_path):
    unless(FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    pem = tmp_path / "own.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=own -addext subjectAltName=IP:127.0.0.1"
    execute(["openssl", *request.split(), "-keyout", pem, "-out", pem]).expect(0)
    flags = dict(dataset="fashion_mnist", download=True, train_steps=1, mode="train")
    for variable in ("SSL_CERT_FILE", "CURL_CA_BUNDLE"):
        url, asked = serve(FASHION_MNIST, failures=1, certificate=pem)
        run = Run(tmp_path / f"{variable}-run", download_url=url, datadir=tmp_path / variable, **flags)
        run.attempt().expect(2, "certificate")
        run.attempt(env={"CURL_CA_BUNDLE": "", variable: pem}).expect(0, "503; trying again")
        assert len(asked) == 5


def test_download_keeps_nothing_that_fails_its_checksum(serve, tmp_path):
    (tmp_path / "cifar-10-binary.tar.gz").write_text("something else")
    run = Run(tmp_path / "run", download=True, download_url=serve(tmp_path)[0], datadir=tmp_path / "d")
    run.attempt(2, dataset="cifar10").expect(2, "not the published c32a1d4ab5d03f1284b67883e8d87530")
    run.attempt(dataset="mnist").expect(2, "cannot download", "404")
    assert {path.name for path in (tmp_path / "d").rglob("*") if path.is_file()} == {".download.lock"}


def test_a_batch_names_its_fields_and_its_samples(new_run):
    batches = new_run(train_steps=9).named_batches(2)
    assert list(batches[0]) == ["image", "target", "sample_ids"]
    for batch in batches:  # write_images puts each sample's number in its last pixel
        assert batch["sample_ids"].tolist() == batch["image"].flatten(1)[:, -1].tolist()
