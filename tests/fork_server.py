"""Starts a lone trainer as a fork of a process that has LibTorch loaded (support/fork_server.cpp)."""

import json
import os
import select
import shutil
import subprocess
import threading

_thread = threading.local()


def can_fork(command):
    """The GPU bundle has no server, and a test may have put a trainer of its own on PATH. JSON can't
    carry every file name."""
    folders = {os.path.dirname(shutil.which(name) or name) for name in ("trainer", "fork_server")}
    return command[0] == "trainer" and len(folders) == 1 and all(map(str.isascii, command))


class Server:
    def __init__(self, env):
        self.env = env
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.process = subprocess.Popen(["fork_server"], env=env, start_new_session=True, **pipes)

    def __del__(self):
        self.process.kill()
        self.process.communicate()


class ForkedTrainer:
    """Has as much of Popen's interface as a caller needs who waits for it before starting the next."""

    def __init__(self, command, env, cwd, stdout, stderr):
        # Libraries read variables while they load, so other variables need another server.
        env = {name: value for name, value in env.items() if name != "PYTEST_CURRENT_TEST"}
        if not hasattr(_thread, "server") or _thread.server.env != env:
            _thread.server = Server(env)
        self.args, self.server, self.returncode = command, _thread.server, None
        request = dict(arguments=command[1:], cwd=os.path.abspath(cwd or "."))
        for name, file in dict(stdout=stdout, stderr=stderr).items():
            request[name] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        self.server.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.pid = int(self.server.process.stdout.readline())

    def wait(self, timeout):
        if self.returncode is None:
            answers = self.server.process.stdout
            if not select.select([answers], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = os.waitstatus_to_exitcode(int(answers.readline()))
        return self.returncode
