"""Two hosts, as network namespaces, over a link so slow that communication takes half as long as compute."""

import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from bench.network import Network, can_make_hosts, sh
from bench.throughput import Setup, data_for, verdict
from bench.workloads import WORKLOADS

GRADIENT_BYTES = 4 * 11_173_962  # ResNet-18's; each of two ranks sends that much per step


def step_seconds(network: Network, setup: Setup) -> float:
    work = setup.work
    with tempfile.TemporaryDirectory() as folder:
        trainer = setup.trainer_command(Path(folder), work.warmup + work.steps)[3:]
        command = network.trainrun("-H", "node1,node2", "--network-interface", "eth0", *trainer)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stdin=subprocess.DEVNULL, timeout=600)
        times = [json.loads(line)["time"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return (times[-1] - times[0]) / work.steps


def report(repeats: int) -> None:
    if not can_make_hosts():
        raise SystemExit("the link's benchmark needs root, iproute2 and OpenSSH")
    with tempfile.TemporaryDirectory() as scratch, Network(Path(scratch), 2) as network:
        setup = Setup("cpu", "resnet18", 2, data_for(WORKLOADS["cpu"]["resnet18"], Path(scratch)))
        setup = replace(setup, flags={"num_threads": 1, "rebind": False})
        free = median(step_seconds(network, setup) for _ in range(repeats))
        bits = round(8 * GRADIENT_BYTES / (free / 2))
        for host in network.hosts:
            limit = f"tbf rate {bits} burst 256kb latency 50ms"
            sh(f"tc -n {network.prefix}{host} qdisc add dev eth0 root {limit}")
        limited = median(step_seconds(network, setup) for _ in range(repeats))
    print(f"\nResNet-18 on two hosts: {free:.3f} s a step, and {limited:.3f} s at {bits / 1e6:.0f} Mbit/s")
    print(verdict(free / limited, 0.85))
