"""Worker processes as tests run them."""

import os
import signal
import subprocess

from support.programs import BUILD_DIR, PATIENCE_SECONDS, wait_until


class Workers:
    """Those of one daemon. Unless the test kills one, it must exit cleanly in the end."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.processes = []

    def start(self, count, *options, wrapper=(), **environment):
        """Returns once they are registered. `wrapper` is a command that execs its arguments."""
        command = [*wrapper, BUILD_DIR / "shardplan-worker", "--server", self.daemon.address]
        environment = {**os.environ, "UCX_TLS": "sm", "UCX_NET_DEVICES": "lo", **environment}
        started = []
        for _ in range(count):
            started.append(subprocess.Popen(map(str, [*command, *options]), env=environment))
            self.processes.append(started[-1])
            # One after the other, so that they take a job's ranks in this order.
            wait_until(lambda: self.is_registered(started[-1]), "a worker to register")
        return started

    def is_registered(self, process):
        assert process.poll() is None, f"the worker exited with {process.returncode}"
        return any(worker.pid == process.pid for worker in self.daemon.status().workers)

    def close(self):
        for process in self.processes:
            process.terminate()
            process.send_signal(signal.SIGCONT)
        try:
            statuses = {process.wait(PATIENCE_SECONDS) for process in self.processes}
        finally:
            for process in self.processes:
                process.kill()
        assert statuses <= {0, -signal.SIGKILL}, statuses

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
