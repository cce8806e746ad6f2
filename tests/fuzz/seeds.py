"""Writes a few valid inputs for each fuzz target, into a folder per target under the one given."""

import gzip
import io
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import save
from torch import nn

import lockstep

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.tied = self.fc.weight

    def forward(self, x):
        with torch.no_grad():
            scale = x.abs().amax(1, keepdim=True) + torch.tensor(1.0)
        halves = nn.functional.dropout(self.norm(self.fc(x)) @ self.tied, 0.1, self.training).chunk(2, 1)
        return (torch.cat(halves[::-1], 1) / scale).view(x.shape[0], -1).relu_()


def without_traces(pairs):
    """What the importer never reads would only slow the target down."""
    unread = "stack_trace from_node guards_code torch_fn module_call_graph device layout"
    return {key: value for key, value in pairs if key not in unread.split()}


def as_json(archive):
    def entry(name):
        content = archive.read(name)
        if name.endswith(".json"):
            return json.loads(content, object_pairs_hook=without_traces)
        return content.decode() if name.endswith("byteorder") else len(content)

    return json.dumps({name.split("/", 1)[1]: entry(name) for name in archive.namelist()}).encode()


def graphs(scratch):
    lockstep.export(Small(), torch.zeros(2, 4), scratch)
    yield as_json(zipfile.ZipFile(scratch))
    torch.export.save(torch.export.export(Small(), (torch.zeros(3, 4),)), scratch)
    yield as_json(zipfile.ZipFile(scratch))
    scratch.unlink()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def image(kind, mode):
    Image.radial_gradient("L").resize((5, 3)).convert(mode).save(file := io.BytesIO(), kind)
    return file.getvalue()


def idx(pack):
    labels = pack(b"\0\0\x08\x01\0\0\0\x02\x03\x07")
    return bytes([len(labels)]) + labels + pack(b"\0\0\x08\x03" + b"\0\0\0\x02" * 3 + bytes(8))


def ply(form, body):
    properties = "".join(f"property float {axis}\n" for axis in "xyz")
    return (
        f"ply\nformat {form} 1.0\nelement vertex 2\n{properties}element face 0\nend_header\n".encode() + body
    )


def main(corpus):
    corpus.mkdir(parents=True, exist_ok=True)
    conllu = "# text = a\n1-2\tab" + "\t_" * 8 + "\n1\tCafé\tc\tNOUN" + "\t_" * 6 + "\n\n"
    seeds = {
        "hostfile": [
            b"a slots=2 max_slots=4 # c\nu@b:3\n/* x */ localhost port=22\n^a\n",
            "c\r\nc\r\n".encode("utf-16"),
        ],
        "overrides": [
            b"trainer.lr=[0.1,1e-3],task.freeze=['a,b',c],seed=3,amp=true",
            b"{task: {experiment: video, blocks: ['1:rgb']}, trainer: {mode: eval}}",
            b'trainer:\n  lr: &a [1, 2]\n  eps: *a\n  optimizer: adam\n---\nmodel_dir: "x\\ty"\n',
        ],
        "idx": [idx(bytes), idx(gzip.compress)],
        "npy": [
            npy(np.ones((2, 3), "f2")),
            npy(np.asfortranarray(np.ones((2, 1, 2), "i8"))),
            npy(np.array(["a", "bé"])),
            npy(np.ones(2, ">u8")),
        ],
        "tokens": [
            np.arange(40, dtype="u4").tobytes(),
            np.array([20240520, 1, 2] + [0] * 254, "u4").tobytes(),
        ],
        "image": [image(kind, mode) for kind in ("BMP", "GIF", "PPM") for mode in ("1", "L", "RGB")]
        + [b"P2 2 1 #\n9 0 9\n"],
        "list": [b"Title\nid;x;label;split\na;1;cat;train\na.png;2;dog;train\n", b'"a.png" 0\r\na.png 1\r\n'],
        "safetensors": [save({"a": np.ones((2, 2), "f4"), "b": np.ones(0, "u1")}, {"k": "v"})],
        "pt2": graphs(corpus.parent / "seed.pt2"),
        "points": [
            b"x,y,z\n0,1,2\n1e-3,.5,-1\n",
            b"1\n2\n",
            b"OFF4 1 0\n0 0 0\n1 0 0\n0 1 0\n1 1 0\n4 0 1 3 2\n",
            ply("ascii", b"0 1 2\n3 4 5\n"),
            ply("binary_big_endian", bytes(24)),
        ],
        "conll": [conllu.encode(), b"-DOCSTART- -X- O\n\nEU NNP B-ORG\n# # O\n\nZoe\xcc\x88 NNP B-PER\n"],
        "manifest": [path.read_bytes() for path in FIXTURES.rglob("manifest.json")],
    }
    for target, contents in seeds.items():
        (corpus / target).mkdir(exist_ok=True)
        for number, content in enumerate(contents):
            (corpus / target / f"seed-{number}").write_bytes(content)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
