"""Input past a documented limit is refused, in little memory."""

import struct
import sys
import zipfile

import pytest

from harness import execute

MEMORY_CAP_MB = 700  # LibTorch alone takes 200
# From a new process, since a child's peak starts at its parent's.
MEASURE = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
sys.exit(code)
"""


def safetensors(header):
    return lambda path: path.write_bytes(struct.pack("<Q", len(text := header())) + text)


def archive(content):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
            file.writestr("m/data/weights/model_weights_config.json", content())

    return write


def text(content):
    return lambda path: path.write_text(content())


def sparse(size):
    def write(path):
        with path.open("wb") as file:
            file.truncate(size)

    return write


def laughs():
    return "trainer:\n  lr: &a0 [1]\n" + "".join(
        f"  k{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 30)
    )


def npy(shape):
    header = f"{{'descr': '<u2', 'fortran_order': False, 'shape': {shape}}}".encode()
    return lambda path: path.write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header)


def listed_cloud(write):
    def write_both(path):
        (path.parent.parent / "trainval.txt").write_text("a/b.ply\n" * 4)
        write(path)

    return write_both


CONFIG = "trainer --config_file {}"
WEIGHTS = "trainer --init_checkpoint {}"
TEXT = "trainer --experiment transformer --mode train --datadir {}"
CLOUDS = "trainer --experiment pointnet_cls --mode train --num_points 4 --num_classes 2 --datadir {}/../.."
PLY = "ply\nformat binary_little_endian 1.0\nelement vertex 99999999999\n{}end_header\n"
CASES = {
    "large configuration": ("a.yaml", sparse(1 << 33), CONFIG, "a.yaml"),
    "nested configuration": ("a.yaml", text(lambda: "[" * 501 + "]" * 501), CONFIG, "nested too deeply"),
    "long list": ("a.yaml", text(lambda: "lr: [" + "1," * 2_000_000 + "]"), CONFIG, "a.yaml"),
    "stray comma": ("a.json", text(lambda: '{"lr": 1}\n,'), CONFIG, "a.json:2: stray punctuation"),
    "aliases": ("a.yaml", text(laughs), CONFIG, "k1"),
    "hostfile": ("hosts", text(lambda: "a\n" * 2_000_000), "trainrun --dry-run --hostfile {} true", "16384"),
    "nested header": ("a.safetensors", safetensors(lambda: b'{"a":' + b"[" * 50_000_000), WEIGHTS, "nested"),
    "wide header": ("a.safetensors", safetensors(lambda: b'{"a":[' + b"{}," * 30_000_000), WEIGHTS, "values"),
    "nested graph": ("a.pt2", archive(lambda: "[" * 50_000_000), "trainer --model {}", "nested more than 64"),
    "zip bomb": ("a.pt2", archive(lambda: bytes(400_000_000)), "trainer --model {}", "unpacks to"),
    "large text": ("train.txt", sparse(1 << 33), TEXT, "train.txt"),
    "huge shape": ("train.npy", npy((1 << 40, 1 << 40)), TEXT, "impossible shape"),
    "many dimensions": ("train.npy", npy((1,) * 40), TEXT, "32 dimensions"),
    "large cloud": ("a/b.ply", listed_cloud(sparse(1 << 33)), CLOUDS, "b.ply"),
    "many vertices": (
        "a/b.ply",
        listed_cloud(text(lambda: PLY.format("".join(f"property float {axis}\n" for axis in "xyz")))),
        CLOUDS,
        "truncated",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_input_past_a_limit_is_refused(case, tmp_path):
    name, write, command, word = CASES[case]
    (tmp_path / name).parent.mkdir(exist_ok=True)
    write(tmp_path / name)
    arguments = command.replace("{}/../..", str(tmp_path)).format(tmp_path / name).split()
    result = execute([sys.executable, "-c", MEASURE, *arguments], timeout=60, cwd=tmp_path).expect(2, word)
    assert int(result.out.split()[-1]) < MEMORY_CAP_MB
