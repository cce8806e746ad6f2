"""An include against the arrows fails to build."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from harness import execute

ROOT = Path(__file__).parent.parent
BUILD = Path(shutil.which("trainer")).parent.parent


def preprocess(layer, header, folder):
    """With the compiler and the include path of that layer's target."""
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    command = next(entry["command"] for entry in commands if f"lockstep_{layer}.dir" in entry["output"])
    paths = re.findall(r"(?<= )(?:-I|-isystem )\S+", command)
    (folder / "probe.cpp").write_text(f'#include "worker/{header}"\n')
    return execute(
        [shlex.split(command)[0], "-std=c++20", *" ".join(paths).split(), "-M", folder / "probe.cpp"]
    )


@pytest.mark.parametrize(
    ("layer", "allowed", "refused"),
    [
        ("graph", "core/assets.h", "compile/passes.h"),
        ("compile", "graph/graph.h", "rank/warnings.h"),
        ("checkpoint", "rank/requests.h", "report/console.h"),
        ("step", "optim/schedule.h", "tasks/registry.h"),
        ("train", "tasks/registry.h", "modes/modes.h"),
    ],
)
def test_a_layer_sees_only_those_below(layer, allowed, refused, tmp_path):
    assert preprocess(layer, allowed, tmp_path).code == 0
    assert f"worker/{refused}: No such file" in preprocess(layer, refused, tmp_path).err


def test_the_layers_have_no_cycle_and_the_manual_has_them_all():
    declared = re.findall(
        r"lockstep_layer\(worker/(\w+) USES ([a-z ]+) BATCH", (ROOT / "worker/CMakeLists.txt").read_text()
    )
    assert {name for name, _ in declared} == {
        path.name for path in (ROOT / "worker").iterdir() if path.is_dir()
    }
    manual = (ROOT / "docs/architecture.md").read_text()
    below = {"collectives", "job", "loader", "proto"}
    for name, uses in declared:  # CMake itself lets static libraries form a cycle
        assert set(uses.split()) <= below
        assert re.search(rf"^ *{name} .*→ {', '.join(uses.split())}$", manual, re.M)
        below.add(name)
