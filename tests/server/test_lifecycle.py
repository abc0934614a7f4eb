"""Starting, systemd's protocols, reloading and stopping."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from probing import is_cached, plan_request, probe

from support.programs import Cli, wait_until


@pytest.fixture
def refused_start(build_dir):
    def run(*options, status=1):
        command = [build_dir / "shardpland", *map(str, options)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == status, done.stderr
        return done.stderr

    return run


def test_stock_clients_and_the_cli_reach_it_on_unix_and_tcp(start_daemon):
    for listen in (None, "127.0.0.1:0", "localhost:0"):
        daemon = start_daemon(listen=listen)
        behind_proxy = daemon.cli.json("status", env={"http_proxy": "http://127.0.0.1:9"})
        assert daemon.status().pid == daemon.process.pid == behind_proxy["pid"]


def test_a_second_daemon_takes_neither_address_nor_database(start_daemon, refused_start):
    first, on_tcp = start_daemon(), start_daemon(listen="127.0.0.1:0")
    other_db, other_socket = first.folder / "other.db", f"unix:{first.folder}/other.sock"
    (first.folder / "link.db").symlink_to(first.db)
    assert "another daemon" in refused_start("--listen", first.address, "--db", other_db)
    assert "in use" in refused_start("--listen", on_tcp.address, "--db", other_db)
    for db in (first.db, first.folder / "link.db"):
        assert "another daemon" in refused_start("--listen", other_socket, "--db", db)
    assert not other_db.exists() and not (first.folder / "other.sock").exists()
    assert first.cli.json("status")["pid"] == first.process.pid


def test_a_file_in_the_sockets_place_is_left_alone(daemon, refused_start):
    precious = daemon.folder / "precious"
    precious.write_text("mine")
    said = refused_start("--listen", f"unix:{precious}", "--db", daemon.folder / "other.db")
    assert "not a socket" in said and precious.read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        (["--listen", "0.0.0.0:0"], 1, "--insecure"),
        (["--listen", "7070"], 2, "HOST:PORT"),
        (["--listen", "localhost:0", "--cache-sise", "1G"], 2, "did you mean 'cache-size'"),
        (["--listen", "localhost:0", "--cache-size"], 2, "needs a value"),
        (["--listen", "localhost:0", "--config", "/nonexistent"], 1, "/nonexistent"),
        (["--listen", "localhost:0", "--grant", "token nobody: all"], 1, "no token 'nobody'"),
        ([], 1, "nothing to listen on"),
    ],
)
def test_bad_options_are_named(refused_start, tmp_path, options, status, said):
    assert said in refused_start("--db", tmp_path / "db", *options, status=status)


def test_systemd_hears_of_readiness_the_watchdog_reloads_and_the_stop(start_daemon, daemon):
    path = str(daemon.folder / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(path)
        manager.settimeout(60)
        told = {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "150000"}
        service = start_daemon(env={**os.environ, **told})

        def next_news():
            while (news := manager.recv(256)) == b"WATCHDOG=1":
                pass
            return news.split()[0]

        assert [manager.recv(256) for _ in range(4)] == [b"READY=1"] + [b"WATCHDOG=1"] * 3
        service.process.send_signal(signal.SIGHUP)
        assert (next_news(), next_news()) == (b"RELOADING=1", b"READY=1")
        service.process.terminate()
        assert next_news() == b"STOPPING=1"


def test_lines_for_journald_start_with_their_priority(build_dir, tmp_path):
    command = [build_dir / "shardpland", "--listen=127.0.0.1:0", "--idle-timeout=1ms", "--db"]
    with open(tmp_path / "log", "w+") as log:
        own = os.fstat(log.fileno())
        for stream in (f"{own.st_dev}:{own.st_ino}", "1:2"):
            environment = {**os.environ, "JOURNAL_STREAM": stream}
            subprocess.run([*command, tmp_path / "db"], stderr=log, env=environment, check=True)
        log.seek(0)
        assert [line.startswith("<6>") for line in log] == [True] * 3 + [False] * 3


def test_socket_activation_serves_a_call_that_came_before_the_start(daemon, build_dir):
    path = daemon.folder / "activated.sock"
    as_systemd = (
        "import os, sys; os.dup2(int(sys.argv[1]), 3);"
        "os.environ.update(LISTEN_FDS='1', LISTEN_PID=str(os.getpid()));"
        "os.execv(sys.argv[2], sys.argv[2:])"
    )
    with socket.socket(socket.AF_UNIX) as listening:
        listening.bind(str(path))
        listening.listen()
        program = [build_dir / "shardpland", "--db", daemon.folder / "activated.db"]
        for _ in range(2):
            asking = [build_dir / "shardplan", "cache", "clear", "--server", f"unix:{path}"]
            with subprocess.Popen(asking, stdout=subprocess.DEVNULL) as early:
                service = subprocess.Popen(
                    [sys.executable, "-c", as_systemd, str(listening.fileno()), *program],
                    pass_fds=[listening.fileno()],
                )
            service.terminate()
            assert (early.returncode, service.wait(60)) == (0, 0)
    assert path.exists()


def test_sigterm_lets_open_calls_finish_and_takes_no_new_ones(start_probe, gate):
    daemon = start_probe()
    watch = daemon.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
    assert next(watch) == b"\x08\x01"  # SERVING
    call = probe(daemon, "k", gate=gate, size=3_000_000)
    wait_until(lambda: daemon.status().load.solves_running)
    daemon.process.terminate()
    assert next(watch) == b"\x08\x02"  # NOT_SERVING
    wait_until(lambda: not Path(daemon.address.removeprefix("unix:")).exists())
    daemon.cli("status", status=3)
    gate.unlink()
    assert len(call.result().contents) == 3_000_000
    assert daemon.process.wait(60) == 0
    daemon.restart()
    assert is_cached(daemon, "k", size=3_000_000)


@pytest.mark.parametrize("timeout", ["100ms", "1h"])
def test_a_drain_ends_at_its_timeout_or_at_a_second_signal(start_probe, gate, timeout):
    daemon = start_probe("--drain-timeout", timeout)
    call = probe(daemon, "k", gate=gate)
    wait_until(lambda: daemon.status().load.solves_running)
    daemon.process.terminate()
    if timeout == "1h":
        wait_until(lambda: "stopping" in daemon.log)
        daemon.process.terminate()
    assert call.exception().code().name == "UNAVAILABLE"
    assert daemon.process.wait(60) == 0


def test_sighup_applies_a_good_file_and_survives_a_bad_one(start_daemon, tmp_path):
    config = tmp_path / "conf"
    config.write_text("cache-size = 1MiB\n")
    daemon = start_daemon("--config", config)
    daemon.call("Planner/MakePlan", plan_request())

    def reload(text, logged):
        config.write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: logged in daemon.log, logged)

    reload("cache-size = 0\ncache-sise = 1\n", "line 2: unknown setting")
    assert (daemon.status().store.limit_bytes, daemon.status().plans.entries) == (1 << 20, 1)
    reload("cache-size = 100\nsolve-threads = 99\n", "solve-threads takes a restart")
    wait_until(lambda: daemon.status().store.limit_bytes == 100)
    assert daemon.status().plans.entries == 0


def test_an_unreachable_daemon_is_exit_status_3():
    assert "cannot reach the daemon at unix:/nonexistent" in Cli("unix:/nonexistent").error(
        "status", status=3
    )
