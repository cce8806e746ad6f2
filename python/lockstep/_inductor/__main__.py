"""`python -m lockstep._inductor TRAINER_PID` compiles the jobs on standard input into their cache folders.

Several processes, of any ranks, may get the same jobs. Each takes those that no other has locked.
"""

import fcntl
import json
import os
import re
import shutil
import signal
import sys
import sysconfig
import traceback
from pathlib import Path

import torch
from torch._inductor import cpp_builder, cpu_vec_isa, exc

from lockstep._inductor.build import build
from lockstep._inductor.replay import Json
from lockstep._orphans import die_with

FORMAT = 1  # the version of requests and manifests
UNUSABLE = 2  # The process prints the reason, and then exits with this code.


def missing_for_gpus() -> str | None:
    from torch.utils._triton import has_triton
    from torch.utils.cpp_extension import CUDA_HOME

    if not has_triton():
        return "it has no Triton for this GPU; install PyTorch's CUDA wheel"
    if not shutil.which(os.environ.get("CC", "gcc")):
        return "it finds no C compiler for Triton; install gcc, or name one in CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "it has no Python.h for Triton; install Python's development package"
    if not Path(CUDA_HOME or "", "include", "cuda.h").exists():
        return "it finds no include/cuda.h; name the CUDA toolkit's folder in CUDA_HOME"
    return None


def missing_tool(request: Json, device: torch.device) -> str | None:
    if request["format"] != FORMAT:
        return "its lockstep package is not the trainer's release; install that"
    if torch.__version__.partition("+")[0] != request["torch"]:
        return f"it has torch {torch.__version__}; install the trainer's, torch=={request['torch']}"
    try:
        compiler = cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return f"it finds no C++ compiler in {os.environ.get('CXX', 'g++')}; install one, and name it in CXX"
    if device.type == "cuda":
        return missing_for_gpus()
    # Inductor says nothing when its trial programs fail, and then generates scalar loops.
    if torch.backends.cpu.get_cpu_capability() != "DEFAULT" and not cpu_vec_isa.valid_vec_isa_list():
        return f"{compiler} cannot build Inductor's vector code; name another compiler in CXX"
    return None


def fault_of_the_host(error: BaseException | None) -> BaseException | None:
    """Returns the host's fault, such as a full disk, that Inductor has wrapped. Rejected C++ is not one."""
    while error is not None and not isinstance(error, OSError | MemoryError | torch.OutOfMemoryError):
        if isinstance(error, exc.CppCompileError) and (
            found := re.search(r".*(Killed|No space left).*", error.output)
        ):
            return OSError(found[0])
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    return error


def compile_job(job: Json, device: torch.device) -> None:
    folder = Path(job["folder"])
    shutil.rmtree(folder, ignore_errors=True)  # A compiler that was killed may have left files.
    folder.mkdir()
    try:
        manifest = build(job["request"], job["hints"], device, folder)
    except Exception as error:
        if fault := fault_of_the_host(error):  # The cache must not remember a fault of the host.
            print(f"{type(fault).__name__}: {fault}".partition("\n")[0])
            raise SystemExit(UNUSABLE) from error
        (folder / "error.txt").write_text(traceback.format_exc())
        manifest = {"refusal": f"{type(error).__name__}: {error}".partition("\n")[0][:200]}
    # The manifest marks the folder as whole, even after a power cut.
    draft = folder / "manifest.partial"
    draft.write_text(json.dumps(manifest))
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    draft.rename(folder / "manifest.json")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(0, signal.SIGKILL))  # This kills the C++ compiler too.
    die_with(int(sys.argv[1]), signal.SIGTERM)
    os.environ["TENSORIFY_PYTHON_SCALARS"] = "0"  # This pass would make Dynamo start again.
    order = json.load(sys.stdin)
    device = torch.device(order["device"])
    if missing := missing_tool(order["jobs"][0]["request"], device):
        print(missing)
        raise SystemExit(UNUSABLE)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    for mode in (fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_EX):
        for job in order["jobs"]:
            with Path(f"{job['folder']}.lock").open("a") as lock:
                try:
                    fcntl.flock(lock, mode)
                except BlockingIOError:
                    continue
                if not Path(job["folder"], "manifest.json").exists():
                    compile_job(job, device)


if __name__ == "__main__":
    main()
