"""Jobs across hosts, through a hostfile and real ssh."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from bench.network import Network, can_make_hosts
from harness import Job, assert_close, assert_same_run, execute, wait_for, write_images

SLOW = ["-x", "TEST_SLEEP=0.05"]


@pytest.fixture
def network(tmp_path, unless):
    unless(can_make_hosts(), "network namespaces (root), iproute2 and OpenSSH")
    (tmp_path / "net").mkdir()
    with Network(tmp_path / "net", 3) as hosts:
        yield hosts


@pytest.fixture
def hostfile(tmp_path):
    (tmp_path / "hosts").write_text("node1:1\nnode2 slots=2\n")
    return tmp_path / "hosts"


def slow_command(run, **changes):
    return run.command(env={"TEST_SLEEP": 1}, **changes)


@pytest.mark.parametrize("flags", [{}, dict(freeze="fc1", save_frozen=False)], ids=["plain", "frozen"])
def test_two_hosts_without_a_shared_folder_match_one(flags, network, hostfile, new_run):
    run = new_run(**flags)
    for steps in (9, 20):
        command = run.command(model_dir=network.private / "run", train_steps=steps)
        execute(network.trainrun("--hostfile", hostfile, *command)).expect(0, "3 ranks")
    run.folder = network.folder / "node1/run"
    assert_close(run.weights(), new_run(**flags).train().weights())
    assert list((network.folder / "node2").iterdir()) == []
    ranks = json.loads((run.folder / "cluster.json").read_text())["ranks"]
    assert [(rank["host"], rank["address"]) for rank in ranks] == [
        ("node1", "10.77.0.1:2410"), ("node2", "10.77.0.2:2410"), ("node2", "10.77.0.2:2411"),
    ]  # fmt: skip


@pytest.mark.parametrize("hosts", ["node1:2,node2:2", "node1:3,node2:2", "node1:1,node2:2,node3:1"])
def test_the_collectives_contract_across_hosts(hosts, network):
    ranks = sum(int(host[-1]) for host in hosts.split(","))
    command = [
        shutil.which("mpirun"),
        *network.ssh,
        "-H",
        hosts,
        "--bind-to",
        "none",
        shutil.which("contract_mpi"),
        ranks,
    ]
    result = execute(network.on(1, command)).expect(0)
    assert result.out.count("[  PASSED  ]") == ranks


BY_NODE_ON_UNEQUAL_SLOTS = ("node1 slots=1\nnode2 slots=3\nnode3 cpu=2\n", "-np 5 --map-by node")
PLACEMENTS = [
    ("node1 slots=2\nnode2 slots=3\n", "-np 4"),
    ("node1 slots=2\nnode2 slots=1\n", ""),
    ("node2 slots=2\nnode1 slots=2\n", "-np 3"),
    ("node1\nnode2\nnode2\nnode2\n", "-np 5"),
    ("node1 slots = 1 # one\nnode1\nnode2 max_slots=2\n", "-n 4"),
    BY_NODE_ON_UNEQUAL_SLOTS,
    ("node1 slots=3\nnode2 slots=3\n", "-np 5 --map-by node"),
    ("node1 slots=3\nnode2 slots=3\n", "-N 2"),
    ("node1 slots=3\nnode2 slots=3\n", "-np 3 --map-by ppr:2:node"),
    ("node1 slots=1\nnode2 slots=2\n", "-np 6 --map-by slot:OVERSUBSCRIBE"),
    ("node1 slots=1\nnode2 slots=2\n", "-np 6 --oversubscribe"),
    ("node1 slots=1\nnode2 slots=2\n", "-np 7 --map-by node:OVERSUBSCRIBE"),
    (None, "-H node2,node1:2,node2"),
    ("node1 slots=2\nnode2 slots=2\nnode3 slots=2\n", "-H node1:1,node3:2 -np 3"),
]


def test_placement_equals_mpiruns(network, hostfile):
    report = [
        "--bind-to",
        "none",
        "sh",
        "-c",
        "echo @ $OMPI_COMM_WORLD_RANK $(hostname) $OMPI_COMM_WORLD_LOCAL_RANK; sleep 0.2",
    ]

    def placed(launcher):
        lines = execute(network.on(1, launcher), timeout=15).expect(0).out.splitlines()
        return sorted(
            (int(words[1]), words[2], int(words[3])) for words in map(str.split, lines) if words[0] == "@"
        )

    found = {"mpirun": {}, "trainrun": {}, "--dry-run": {}}
    for text, flags in PLACEMENTS:
        hostfile.write_text(text or "")
        arguments = [*network.ssh, *(["--hostfile", hostfile] if text else []), *flags.split(), *report]
        for launcher in ("mpirun", "trainrun"):
            found[launcher][text, flags] = placed([shutil.which(launcher), *arguments])
        plan = json.loads(
            execute(network.on(1, ["trainrun", "--dry-run", "--json", *arguments])).expect(0).out
        )
        found["--dry-run"][text, flags] = [
            (rank["rank"], rank["host"], rank["local_rank"]) for rank in plan["ranks"]
        ]
    if ") 4." in execute(["mpirun", "--version"]).out:  # a limit that docs/install.md states
        del found["--dry-run"][BY_NODE_ON_UNEQUAL_SLOTS]
    for way in ("trainrun", "--dry-run"):
        assert {
            case: (ranks, found["mpirun"][case])
            for case, ranks in found[way].items()
            if ranks != found["mpirun"][case]
        } == {}


def test_arguments_and_nccl_variables_arrive_unchanged(network):
    words = ["a b", "it's", '"quoted"', "$HOME `id` $(id)", "", "*;\\", "--host", "-x"]
    script = 'printf "<%s>" "$NCCL_DEBUG" "$MINE" "$@"'
    command = network.trainrun("-H", "node2", "-x", "MINE=x 'y' $z", "sh", "-c", script, "-", *words)
    assert (
        execute(command, env={"NCCL_DEBUG": "WARN"})
        .expect(0)
        .out.endswith("".join(f"<{word}>" for word in ["WARN", "x 'y' $z", *words]))
    )


def test_an_unreachable_host_fails_by_name(network, new_run):
    execute(network.trainrun("-H", "node1,node9", *new_run().command()), timeout=30).expect(69, "node9")


def test_a_rank_with_other_data_or_settings_is_named(network, hostfile, new_run):
    for host, samples, seed in ((1, 101, 1), (2, 101, 1), (3, 100, 2)):
        write_images(network.folder / f"node{host}", train=samples)
        (network.folder / f"node{host}/c.yaml").write_text(f"trainer: {{seed: {seed}}}")
    launch = network.trainrun("-H", "node1,node2,node3")
    execute([*launch, *new_run(datadir=network.private).command()]).expect(
        2, "rank 2 on node3", "100 samples"
    )
    execute([*launch, *new_run(config_file=network.private / "c.yaml").command()]).expect(
        2, "rank 2 on node3 has trainer.seed 2"
    )


def test_decoy_bridges(network, hostfile, new_run):
    network.add_decoys()
    execute(
        network.trainrun("--hostfile", hostfile, "--network-interface", "eth0", *new_run().command())
    ).expect(0)
    unaided = execute(network.trainrun("--hostfile", hostfile, *new_run().command()), timeout=30)
    assert unaided.err.startswith("warning: node1 and node2 both have the interface docker0")


def test_doctor(network, hostfile, new_run):
    write_images(network.folder / "node1")
    doctor = network.on(1, ["trainrun", "doctor", *network.ssh, "--hostfile", hostfile])
    execute([*doctor, *new_run().command()]).expect(
        0, "host node2", "rank 2 on node2", "shared memory", "GB/s"
    )
    report = execute([*doctor, *new_run(datadir=network.private).command()]).expect(2).out
    assert "FAILED" not in report.partition("rank 1")[0]
    assert "holds no data set" in report.partition("rank 1")[2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_launcher(number, network, hostfile, new_run):
    run = new_run(train_steps=100_000)
    with Job(network.trainrun("--hostfile", hostfile, *SLOW, *slow_command(run))) as job:
        wait_for(lambda: run.lines("train"))
        assert len(network.workers()) == 3
        job.process.send_signal(number)
        assert job.finish(30).code == (-number if number == signal.SIGKILL else 75)
        wait_for(lambda: not network.workers(), 10)


def test_a_partition_ends_the_job_and_names_the_rank(network, hostfile, new_run):
    run = new_run(train_steps=100_000, collective_timeout=3)
    with Job(network.trainrun("--hostfile", hostfile, *SLOW, *slow_command(run))) as job:
        wait_for(lambda: run.lines("train"))
        network.cut_off(2)
        result = job.finish(3 + 5).expect(69, "rank 1 on node2", "last collective")
        # mpirun sometimes warns of a harmless race as it starts ssh.
        assert next(line for line in result.err.splitlines() if "plm:ssh" not in line).startswith("error: ")
        wait_for(lambda: not network.workers(), 10)


def test_a_lost_host_is_dropped_and_taken_back_and_the_bits_are_those_of_one_rank(network, hostfile, new_run):
    flags = dict(
        virtual_ranks=4, dtype="float32", dropout=0.2, checkpoint_interval=10**6, collective_timeout=3
    )
    run = new_run(**flags, train_steps=10**6)
    options = ["--hostfile", hostfile, "--max-restarts", 1, "--min-np", 1, *SLOW]

    def await_a_step_on(ranks):
        wait_for(
            lambda: (
                run.lines("train")
                and len(json.loads((run.folder / "cluster.json").read_text())["ranks"]) == ranks
            )
        )
        steps = len(run.lines("train"))
        wait_for(lambda: len(run.lines("train")) > steps + 1)

    with Job(network.trainrun(*options, *slow_command(run))) as job:
        await_a_step_on(3)
        network.cut_off(2)
        await_a_step_on(1)
        network.reconnect(2)
        await_a_step_on(3)
        job.process.terminate()
        job.finish().expect(
            75, "the last that was finished", "node2 is unreachable", "node2 is back: going from 1 to 3"
        )
    steps = len(run.lines("train")) + 1
    assert_same_run(run.train(train_steps=steps), new_run(**flags).train(train_steps=steps))


def test_a_survivor_without_the_run_folder_says_so(network, hostfile, new_run):
    run = new_run(train_steps=10**6)
    command = slow_command(run, model_dir=network.private / "run")
    run.folder = network.folder / "node1/run"
    with Job(network.trainrun("--hostfile", hostfile, *SLOW, *command)) as job:
        wait_for(lambda: len(run.lines("train")) > 1)
        os.kill(json.loads((run.folder / "cluster.json").read_text())["ranks"][0]["pid"], signal.SIGKILL)
        result = job.finish(10).expect(69, "rank 0 on node1")
    assert "from its last checkpoint: node2 does not have the run folder" in result.err
    assert list((network.folder / "node2").iterdir()) == []


def test_losing_rank_zeros_host_never_starts_afresh(network, new_run):
    run = new_run(train_steps=100_000, collective_timeout=3)
    command = slow_command(run, model_dir=network.private / "run")
    run.folder = network.folder / "node2/run"
    with Job(
        network.trainrun("-H", "node2,node3", "--max-restarts", 3, "--min-np", 1, *SLOW, *command)
    ) as job:
        wait_for(run.checkpoints)
        network.cut_off(2)
        result = job.finish()
    assert result.code == 2
    assert "needs a shared run folder" in result.errors[-1]
    execute(network.trainrun("-H", "node2,node3", "--min-np", 1, *command)).expect(
        2, "needs a shared run folder"
    )


def test_nor_does_going_back_to_a_host_that_has_lost_the_run_folder(network, hostfile, new_run):
    run = new_run(train_steps=10**6)
    command = slow_command(run, model_dir=network.private / "run")
    hostfile.write_text("node1:1")

    def await_more_steps():
        steps = len(run.lines("train"))
        wait_for(lambda: len(run.lines("train")) > steps + 1)

    # A link stands for each host's mount.
    run.folder = network.folder / "shared"
    run.folder.mkdir()
    for node in ("node1", "node2"):
        (network.folder / node / "run").symlink_to(run.folder)
    with Job(network.trainrun("--hostfile", hostfile, *SLOW, *command)) as job:
        await_more_steps()
        hostfile.write_text("node2:1")
        wait_for(lambda: "node2" in (run.folder / "cluster.json").read_text())
        (network.folder / "node1/run").unlink()
        first_start = (run.folder / "cluster.json").read_text()
        hostfile.write_text("node1:1")
        wait_for(lambda: (run.folder / "cluster.json").read_text() != first_start)
        await_more_steps()
        job.process.terminate()
        job.finish().expect(75, "has moved from node2 to node1", "goes on as it was")
    assert not (network.folder / "node1/run/params.yaml").exists()


def test_a_changed_hostfile_grows_and_shrinks_the_job(network, hostfile, new_run):
    run = new_run(train_steps=150)
    hostfile.write_text("node1:1\n")
    with Job(network.trainrun("--hostfile", hostfile, *SLOW, *slow_command(run))) as job:
        wait_for(lambda: run.lines("train"))
        hostfile.write_text("node1 slots=oops\n")
        time.sleep(1.5)
        for text, ranks in (("node1:1\nnode2:2\n", 3), ("node1:1\nnode3:1\n", 2)):
            hostfile.write_text(text)
            wait_for(
                lambda ranks=ranks: (
                    len(json.loads((run.folder / "cluster.json").read_text())["ranks"]) == ranks
                )
            )
        job.finish().expect(0, "the job goes on as it is")
    assert run.column("step") == list(range(1, 151))
    assert_close(run.weights(), new_run(train_steps=150).train().weights())


def test_fit_across_hosts(network, hostfile, tmp_path):
    script = f"""
import copy, sys, torch, lockstep
sys.path.insert(0, {str(Path(__file__).parent)!r})
from python_data import Points
model = torch.nn.Linear(5, 3).double()
alone, data = copy.deepcopy(model), Points(noise=True)
lockstep.fit(alone, data, global_batch_size=16, epochs=2)
lockstep.fit(model, data, global_batch_size=16, epochs=2, hostfile={str(hostfile)!r})
torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-8)
"""
    variables = {
        "PYTHONPATH": Path(__file__).parents[1] / "python",
        "OMPI_MCA_" + network.ssh[1]: network.ssh[2],
    }
    execute(network.on(1, [sys.executable, "-c", script]), env=variables, cwd=tmp_path).expect(0, "3 ranks")
