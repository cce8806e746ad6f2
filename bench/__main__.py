"""./run bench: the trainer beside PyTorch, on the same work and the same machine."""

import argparse
import subprocess
import sys
from collections.abc import Callable

from bench import (
    all_reduce,
    arrays,
    chaos,
    compare,
    costs,
    data_memory,
    eager,
    families,
    fashion,
    finetune,
    fit,
    fit_race,
    goodput,
    hugging_face,
    language,
    link,
    loader,
    memory,
    race,
    recovery,
    shapes,
    small_samples,
    soak,
)
from bench.workloads import WORKLOADS


def gpu_count() -> int:
    """Asked of another process: this one's memory would count towards the peak of those it starts."""
    return int(
        subprocess.check_output([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"])
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help="workloads (default: all of the device's); or families, eager, race, fit_race, arrays, "
        "all_reduce, link, overhead, import, scale, accuracy, fashion, loader, fit, hugging_face, finetune, "
        "language, shapes, small_samples, recovery, goodput, chaos, virtual_ranks, soak, memory, data_memory",
    )
    parser.add_argument("--members", type=int, nargs="+", default=arrays.MEMBERS, help="for arrays")
    parser.add_argument(
        "--families", nargs="+", choices=[*eager.MODELS, *race.ON_GPUS], help="for families, eager and race"
    )
    parser.add_argument("--device", choices=list(WORKLOADS), help="default: cuda where there is a GPU")
    parser.add_argument("--ranks", type=int, help="default: 2 on the CPU, or one per GPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--faults", type=int, default=300, help="for chaos")
    parser.add_argument("--seed", type=int, default=1, help="for chaos")
    parser.add_argument("--minutes", type=float, default=20, help="for soak")
    args = parser.parse_args()

    device = args.device or ("cuda" if gpu_count() else "cpu")
    ranks = args.ranks or (2 if device == "cpu" else gpu_count())

    def run_race() -> None:
        names = args.families or [*(race.ON_GPUS if device == "cuda" else families.NAMES)]
        if not race.report(device, names, ranks, args.repeats):
            sys.exit(1)

    def run_fit_race() -> None:
        if not fit_race.report(device, ranks, args.repeats):
            sys.exit(1)

    others: dict[str, Callable[[], None]] = {
        "families": lambda: families.report(args.repeats, args.families or [*families.NAMES]),
        "eager": lambda: eager.report(args.repeats, args.families or [*eager.MODELS]),
        "race": run_race,
        "fit_race": run_fit_race,
        "arrays": lambda: arrays.report(device, ranks, args.repeats, args.members),
        "all_reduce": lambda: all_reduce.report(args.repeats),
        "link": lambda: link.report(args.repeats),
        "overhead": lambda: costs.report_overhead(args.repeats),
        "import": lambda: costs.report_import(args.repeats),
        "scale": lambda: costs.report_scale(args.repeats),
        "loader": lambda: loader.report(args.repeats),
        "finetune": lambda: finetune.report(args.repeats),
        "fit": lambda: fit.report(args.repeats),
        "hugging_face": lambda: hugging_face.report(args.repeats),
        "data_memory": lambda: data_memory.report(args.repeats),
        "accuracy": costs.report_accuracy,
        "fashion": lambda: fashion.report(args.repeats),
        "language": lambda: language.report(args.repeats),
        "memory": lambda: memory.report(args.repeats),
        "shapes": shapes.report,
        "small_samples": lambda: small_samples.report(args.repeats),
        "soak": lambda: soak.report(args.minutes),
        "recovery": lambda: recovery.report(args.repeats),
        "goodput": lambda: goodput.report(args.repeats),
        "virtual_ranks": lambda: costs.report_virtual_ranks(args.repeats),
        "chaos": lambda: chaos.report(args.faults, args.seed),
    }
    if unknown := set(args.names) - {*WORKLOADS[device], *others}:
        parser.error(
            f"unknown workload {unknown.pop()}; on {device} there are: {', '.join(WORKLOADS[device])}"
        )
    workloads = [name for name in args.names or WORKLOADS[device] if name not in others]
    all_ran = not workloads or compare.report(device, workloads, ranks, args.repeats)
    for name in args.names:
        if name in others:
            others[name]()
    sys.exit(0 if all_ran else 1)


main()
