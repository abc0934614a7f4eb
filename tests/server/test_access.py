"""TLS, tokens and rights."""

import os
import shutil
import signal
import subprocess

import grpc
import pytest
from probing import plan_request, refusal

from support.programs import CHANNEL_OPTIONS, Cli, wait_until

SECRET = "correct-horse-battery-staple"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")

    def issue(name, *options):
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        names = f"-subj /CN={name} -keyout {name}.key -out {name}.crt"
        command = [*request.split(), *names.split(), *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    issue("authority")
    issue("stranger")
    for name in ("server", "operator", "launcher"):
        signed = ("-CA", "authority.crt", "-CAkey", "authority.key")
        issue(name, *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    (folder / "token").write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n")
    return folder


@pytest.fixture
def start_tls(start_daemon, keys):
    pair = ("--tls-cert", keys / "server.crt", "--tls-key", keys / "server.key")
    return lambda *options: start_daemon(*pair, *options, listen="127.0.0.1:0")


def tls_cli(daemon, keys, name=None, **environment):
    if name:
        environment["SHARDPLAN_TLS_CERT"] = keys / f"{name}.crt"
        environment["SHARDPLAN_TLS_KEY"] = keys / f"{name}.key"
    return Cli(daemon.address, SHARDPLAN_TLS_CA=keys / "authority.crt", **environment)


def test_loopback_callers_may_plan_and_nothing_else(start_daemon, pb):
    daemon = start_daemon(listen="127.0.0.1:0")
    key = daemon.call("Planner/MakePlan", plan_request()).plan.key
    for command in (["clear"], ["evict", key], ["keep", key], ["verify"]):
        assert "lacks the right 'cache'" in daemon.cli.error("cache", *command)
    assert "'cache'" in refusal(daemon.call, "Admin/ImportCache", pb.CacheArchive())[1]
    assert "'jobs'" in refusal(list, daemon.call("Transfers/RunJob", pb.Job()))[1]
    registration = daemon.call("Transfers/RegisterWorker", iter([pb.WorkerMessage()]))
    assert refusal(list, registration)[0] == "PERMISSION_DENIED"
    assert daemon.status().plans.entries == 1


def test_certificates_admit_and_grants_give_rights(start_tls, keys):
    grant = ("--grant", "certificate operator: cache")
    daemon = start_tls("--tls-client-ca", keys / "authority.crt", *grant)
    tls_cli(daemon, keys, "operator")("cache", "clear")
    tls_cli(daemon, keys, "launcher")("status")
    assert "certificate launcher" in tls_cli(daemon, keys, "launcher").error("cache", "clear")
    assert "client certificate" in tls_cli(daemon, keys).error("status")
    assert tls_cli(daemon, keys, "stranger")("status", status=None).returncode in (1, 3)
    daemon.cli("status", status=3)


def test_tokens_admit_until_a_reload_replaces_them(start_tls, keys, tmp_path, pb):
    token = shutil.copy(keys / "token", tmp_path)
    daemon = start_tls("--token", f"ci:{token}", "--grant", "token ci: all")
    bearer = tls_cli(daemon, keys, SHARDPLAN_TOKEN=SECRET)
    bearer("cache", "clear")
    assert "does not know" in tls_cli(daemon, keys, SHARDPLAN_TOKEN=SECRET[:-1]).error("status")
    credentials = grpc.ssl_channel_credentials((keys / "authority.crt").read_bytes())
    with grpc.secure_channel(daemon.address, credentials, CHANNEL_OPTIONS) as channel:
        status = daemon.method("Admin/GetStatus", channel)
        assert refusal(status, pb.StatusRequest())[0] == "UNAUTHENTICATED"
        assert status(pb.StatusRequest(), metadata=[("authorization", f"Bearer {SECRET}")]).pid
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
    (tmp_path / "token").write_text("another-secret-altogether")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in daemon.log)
    assert "does not know" in bearer.error("status")
    assert 'peer="token ci"' in daemon.log and SECRET[:-1] not in daemon.log


def test_tls_alone_or_with_the_wrong_key_does_not_start(start_tls, keys):
    with pytest.raises(AssertionError, match="needs --tls-client-ca or --token"):
        start_tls()
    with pytest.raises(AssertionError, match="not a pair"):
        start_tls("--insecure", "--tls-key", keys / "stranger.key")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can call as another user")
def test_other_users_on_the_unix_socket_have_what_they_are_granted(start_daemon, build_dir):
    grants = ("anyone: none", "user 4001: plan", "group 4100: all")
    daemon = start_daemon(*(f"--grant={grant}" for grant in grants))
    daemon.folder.chmod(0o755)
    program = shutil.copy(build_dir / "shardplan", daemon.folder)

    def may(command, user, groups=()):
        done = subprocess.run(
            [program, *command.split(), "--server", daemon.address],
            capture_output=True,
            text=True,
            user=user,
            group=user,
            extra_groups=groups,
        )
        assert done.returncode == 0 or f"(uid {user}) lacks the right" in done.stderr
        return done.returncode == 0

    assert not may("status", 4000)
    assert may("status", 4001) and not may("cache clear", 4001)
    assert may("cache clear", 4000, groups=[4100]) and may("cache clear", 0)
