"""trainrun on one host, and the ranks' addresses."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from harness import Job, assert_identical, execute, wait_for

SLOW = {"TEST_SLEEP": 0.02}


def dry_run(tmp_path, text, *flags, env=None):
    (tmp_path / "hosts").write_bytes(text if isinstance(text, bytes) else text.encode())
    hosts = ["--hostfile", "hosts"] if text else []
    return execute(
        ["trainrun", "--dry-run", "--json", *hosts, *flags, "trainer", "--device=cpu"], cwd=tmp_path, env=env
    )


def hosts_of(result):
    return [rank["host"] for rank in json.loads(result.expect(0).out)["ranks"]]


@pytest.mark.parametrize(
    "text",
    [
        "w.1.test slots=2\nw.2.test slots=1\n",
        "w.1.test:2\r\nw.2.test:1",
        "\ufeff# the rack\n\n  w.1.test\tSlots = 2  // two\n"
        "/* not\nthis */ me@w.2.test max-slots=1 port=22 # end",
        "w.1.test\nw.2.test\nw.1.test\nw.3.test\n^w.3.test\n",
        "w.1.test:2\r\nw.2.test\r\n".encode("utf-16"),
    ],
)
def test_hostfiles_as_people_write_them(text, tmp_path):
    assert hosts_of(dry_run(tmp_path, text)) == ["w.1.test", "w.1.test", "w.2.test"]


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("a.test\nb.test slot=2\n", [], ["hosts:2", "did you mean 'slots'"]),
        ("\n\na.test slots=two\n", [], ["hosts:3", "'two'"]),
        ("a.test:2\na.test:2\n", [], ["hosts:2", "listed before"]),
        ("a.test b.test\n", [], ["hosts:1", "one host per line"]),
        ("a.test\n-oProxyCommand\n", [], ["hosts:2", "not a valid host"]),
        ("", ["-H", "-a.test"], ["not a valid host"]),
        ("# none\n", [], ["lists no host"]),
        ("a.test:2\n", ["-np", "3"], ["--oversubscribe"]),
        ("a.test max_slots=2\n", ["-np", "3", "--oversubscribe"], ["max_slots is 2"]),
        ("", ["-np", "0"], ["-np takes a number"]),
    ],
)
def test_bad_hosts_are_refused(text, flags, words, tmp_path):
    dry_run(tmp_path, text, *flags).expect(2, *words)


def test_dry_run_gives_addresses_and_the_command(tmp_path):
    flags = [
        "-np",
        "4",
        "--base-port",
        "3000",
        "--network-interface",
        "ib0",
        "--tag-output",
        "--mca",
        "a",
        "b",
        "--wdir",
        "/x",
    ]
    plan = json.loads(dry_run(tmp_path, "", *flags, env={"MULTI_HLS_IPS": "a.test,b.test"}).expect(0).out)
    assert [rank["address"] for rank in plan["ranks"]] == [
        "a.test:3000",
        "a.test:3001",
        "b.test:3000",
        "b.test:3001",
    ]
    assert set(plan["ranks"][0]) == {"rank", "host", "local_rank", "address", "pid", "device"}
    for part in ("NCCL_SOCKET_IFNAME==ib0", "btl_tcp_if_include ib0", "--tag-output --mca a b --wdir /x"):
        assert part in " ".join(plan["command"])


def test_without_np_there_is_one_worker_per_visible_gpu(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nfor i in 0 1 2 3; do echo GPU $i: some GPU; done\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    count = ["trainrun", "sh", "-c", "echo @"]
    assert execute(count, env=env).expect(0, "one per GPU").out.count("@") == 4
    assert execute(count, env=env | {"CUDA_VISIBLE_DEVICES": "1,3"}).expect(0).out.count("@") == 2


def ask(address, path, token=None, method="GET"):
    request = urllib.request.Request(
        f"http://{address}{path}", b"" if method == "POST" else None, method=method
    )
    if token is not None:
        request.add_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=20
        ) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@contextlib.contextmanager
def running(run, env=SLOW, **changes):
    """Under plain mpirun. Gives the job, the ranks' addresses and the token."""
    with run.start(2, env, train_steps=10**6, checkpoint_interval=10**6, mode="train", **changes) as job:
        wait_for(lambda: len(run.lines("train")) > 3)
        ranks = json.loads((run.folder / "cluster.json").read_text())["ranks"]
        assert [rank["pid"] for rank in ranks] == [job.pid_of(0), job.pid_of(1)]
        yield job, [rank["address"] for rank in ranks], (run.folder / "control.token").read_text().strip()


def test_without_the_token_nothing_changes_or_shows(new_run):
    run = new_run()
    with running(run) as (job, addresses, token):
        assert (run.folder / "control.token").stat().st_mode & 0o777 == 0o600
        assert addresses[1].startswith("127.0.0.1:")
        assert ask(addresses[1], "/health") == (200, "ok\n")
        for route in (
            "GET /status",
            "GET /metrics",
            "GET /nothing",
            "POST /stop",
            "POST /checkpoint",
            "POST /profile",
        ):
            method, path = route.split()
            for wrong in (None, "", token[:-1], "0" * len(token)):
                assert ask(addresses[1], path, wrong, method) == (401, "this needs the job's token\n")
        step = json.loads(ask(addresses[1], "/status", token)[1])["step"]
        wait_for(lambda: run.column("step")[-1] > step + 10)
        assert run.checkpoints() == []
        ask(addresses[1], "/stop", token, "POST")
        job.finish().expect(75)


def test_a_mistyped_rank_count_resizes_nothing(new_run):
    with running(new_run()) as (_, addresses, token):
        for count in ("x", "0", "-1", ""):
            assert ask(addresses[0], f"/resize?ranks={count}", token, "POST")[0] == 400
        assert ask(addresses[0], "/resize?ranks=1", token, "POST") == (200, "unsupervised")


def test_promtool_accepts_the_metrics(new_run, unless):
    unless(shutil.which("promtool"), "Prometheus's promtool")
    with running(new_run()) as (_, addresses, token):
        text = ask(addresses[1], "/metrics", token)[1]
    assert 'lockstep_phase_seconds_total{rank="1",phase="forward"}' in text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True, timeout=60)


def test_slow_and_malformed_clients_are_cut_off_while_training_goes_on(new_run):
    run = new_run()
    with running(run) as (_, addresses, token), contextlib.ExitStack() as stack:
        host, port = addresses[0].split(":")
        clients = [stack.enter_context(socket.create_connection((host, port), 20)) for _ in range(20)]
        bad = [
            b"\xff\0" * 100 + b"\r\n\r\n",
            b"GET /" + b"a" * 100_000,
            b"POST /stop HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n",
        ]
        for client, data in zip(clients, bad, strict=False):
            with contextlib.suppress(ConnectionError):
                client.sendall(data)

        def dribbler_is_cut_off():
            try:
                clients[-1].send(b"G")
            except ConnectionError:
                return True

        wait_for(dribbler_is_cut_off, 10)
        step = json.loads(ask(addresses[0], "/status", token)[1])["step"]
        wait_for(lambda: run.column("step")[-1] > step)


def test_a_busy_default_port_gives_way_and_a_busy_chosen_one_is_an_error(new_run):
    with running(new_run()) as (_, first, _), running(new_run()) as (_, second, _):
        assert len({*first, *second}) == 4
        port = first[0].split(":")[1]
        execute(["trainrun", "--base-port", port, *new_run().command()]).expect(2, f"port {port}")
        for flag in ("base_port", "profiler_port"):
            new_run(**{flag: port}).attempt().expect(2, f"port {port}")


def test_status_points_out_a_rank_that_computes_slowly(new_run):
    run = new_run()
    with running(run, {"TEST_SLEEP": 0.2, "TEST_SLEEP_RANK": 1}):
        execute(["trainrun", "status", run.folder]).expect(
            0, "all_reduce", "straggler: rank 1 is slow in computing"
        )


def test_status_points_out_a_rank_that_loads_slowly(new_run):
    run = new_run(task="slow_loading")
    with running(run, {"TEST_SLEEP_RANK": 1}):
        execute(["trainrun", "status", run.folder]).expect(0, "straggler: rank 1 is slow in loading")


def lanes(path):
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    return {rank: [event["name"] for event in events if event["pid"] == rank] for rank in (0, 1)}


def test_a_detached_job_can_be_watched_and_steered(new_run, tmp_path):
    run = new_run(train_steps=10**6, checkpoint_interval=10**6, mode="train")
    started = execute(["trainrun", "-np", 2, "--oversubscribe", "--detach", *run.command(env=SLOW)], env=SLOW)
    daemon = int(started.expect(0, "running in the background").out.split("process ")[1].split(";")[0])
    try:
        wait_for(lambda: run.lines("train"))
        execute(["trainrun", "--detach", *run.command()]).expect(2, "another trainrun")
        assert len(execute(["trainrun", "status", run.folder]).expect(0, "samples/s").out.splitlines()) >= 3
        execute(["trainrun", "checkpoint", run.folder]).expect(0, "saved")
        assert len(run.checkpoints()) == 1
        execute(
            ["trainrun", "profile", run.folder, "--seconds", 1, "--operators", "-o", tmp_path / "t.json"]
        ).expect(0)
        for names in lanes(tmp_path / "t.json").values():
            assert {"loading", "forward", "backward", "collectives", "update", "lockstep::linear"} <= set(
                names
            )
        execute(["trainrun", "stop", run.folder]).expect(0, "goes on from")
        assert len(run.checkpoints()) == 2
        execute(["trainrun", "logs", "-f", run.folder]).expect(0, "step 1/", "ended with exit code 75")
        execute(["trainrun", "status", run.folder]).expect(69, "is not running")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(daemon, signal.SIGKILL)


def test_detach_reports_a_job_that_cannot_start(new_run, tmp_path):
    execute(["trainrun", "--detach", *new_run(datadir=tmp_path / "none").command()]).expect(
        2, "does not exist"
    )


def test_a_planned_profile_and_the_debug_report_change_nothing(new_run):
    run = new_run(profile_step=3, profile_steps=4, metrics_debug=True)
    run.attempt(2).expect(0, "counters: 20 steps", "p99")
    assert [names.count("backward") for names in lanes(run.folder / "profile-step-3.json").values()] == [4, 4]
    assert_identical(run, new_run().train(2))


def test_a_bad_configuration_is_never_restarted(new_run):
    result = execute(
        ["trainrun", "-np", 2, "--oversubscribe", "--max-restarts", 3, *new_run(lr=-1).command()]
    ).expect(2)
    assert "restart" not in result.err


def test_a_restart_keeps_its_ports_and_the_last_good_hostfile(new_run, tmp_path):
    (tmp_path / "hosts").write_text("localhost:2")
    run = new_run(train_steps=150)
    flags = ["--hostfile", tmp_path / "hosts", "--max-restarts", 1, "--base-port", 24810]
    with Job(["trainrun", *flags, *run.command(env=SLOW)], SLOW) as job:
        wait_for(run.checkpoints)
        (tmp_path / "hosts").write_text("localhost:two")
        os.kill(job.pid_of(1), signal.SIGKILL)
        job.finish().expect(0, "restart 1 of 1", "the job goes on as it is")
    assert_identical(run, new_run(train_steps=150).train(2))


def test_restarts_back_off_and_end():
    result = execute(["trainrun", "--max-restarts", 3, "--backoff", 0.1, "sh", "-c", "exit 7"])
    assert result.code == 7
    assert [line.split(" in ")[1] for line in result.err.splitlines() if "restart" in line] == [
        "0 s",
        "0.1 s",
        "0.2 s",
    ]


@pytest.mark.parametrize(("interrupts", "grace", "code"), [(2, 600, 130), (1, 1, 69)])
def test_a_second_interrupt_or_the_end_of_the_grace_stops_at_once(interrupts, grace, code, new_run):
    run = new_run()
    with Job(["trainrun", "--grace", grace, *run.command(env=SLOW)], {"TEST_SLEEP": 600}) as job:
        wait_for((run.folder / "cluster.json").exists)
        for _ in range(interrupts):
            job.process.send_signal(signal.SIGINT)
            time.sleep(0.2)
        assert job.finish(15).code == code
        wait_for(lambda: not job.members(), 5)


def test_an_mpirun_that_was_stopped_is_woken(new_run):
    run = new_run(train_steps=100)
    with Job(["trainrun", "-np", "2", "--oversubscribe", *run.command(env=SLOW)], SLOW) as job:
        wait_for(lambda: run.lines("train"))
        (mpirun,) = Path(f"/proc/{job.process.pid}/task/{job.process.pid}/children").read_text().split()
        os.kill(int(mpirun), signal.SIGSTOP)
        job.finish(60).expect(0, "mpirun had been stopped")
