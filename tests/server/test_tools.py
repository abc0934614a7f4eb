"""Metrics, health, reflection and the units, as operators' tools see them."""

import http.client
import json
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from probing import plan_request, refusal

from support.programs import ROOT, methods


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"{tool} is not installed")


def run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def metrics_port(start_daemon, pb):
    daemon = start_daemon("--metrics", "127.0.0.1:0")
    for _ in range(3):
        daemon.call("Planner/MakePlan", plan_request())
    refusal(daemon.call, "Planner/MakePlan", pb.PlanRequest())
    return int(re.search(r"metrics on http://127.0.0.1:(\d+)", daemon.log)[1])


def get(port, path="/metrics", verb="GET"):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(verb, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_metrics_count_calls_hits_and_phases(metrics_port):
    lines = get(metrics_port)[1].splitlines()
    values = dict(line.removeprefix("shardplan_").split() for line in lines if line[0] != "#")
    expected = {
        'cache_hits_total{kind="plan"}': "2",
        'solves_total{kind="plan"}': "1",
        'calls_total{method="Planner/MakePlan",code="OK"}': "3",
        'calls_total{method="Planner/MakePlan",code="INVALID_ARGUMENT"}': "1",
        'call_seconds_bucket{method="Planner/MakePlan",le="+Inf"}': "4",
        'phase_seconds_count{phase="store"}': "1",
        'phase_seconds_count{phase="answer"}': "3",
    }
    assert {name: values.get(name) for name in expected} == expected


def test_the_metrics_port_serves_nothing_else_and_outlasts_silent_peers(metrics_port):
    assert (get(metrics_port, "/")[0], get(metrics_port, verb="POST")[0]) == (404, 405)
    with ExitStack() as stack:
        for number in range(50):
            peer = stack.enter_context(socket.create_connection(("127.0.0.1", metrics_port)))
            peer.sendall([b"", b"\n\n", b"x" * 9000][number % 3])
        assert get(metrics_port, "/metrics?a=b")[0] == 200


@needs("promtool")
def test_promtool_accepts_the_metrics(metrics_port):
    run("promtool", "check", "metrics", input=get(metrics_port)[1])


def test_health_knows_the_services(daemon):
    check = daemon.channel.unary_unary("/grpc.health.v1.Health/Check")
    assert check(b"") == check(b"\x0a\x14shardplan.v1.Planner") == b"\x08\x01"
    assert refusal(check, b"\x0a\x11shardplan.v1.Plan")[0] == "NOT_FOUND"


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_gives_all_that_a_call_needs(daemon, tmp_path, version):
    schema = tmp_path / "schema"
    run("protoc", f"-I{ROOT}/proto", f"-o{schema}", "standard/reflection.proto")
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(schema.read_bytes()).file
    types = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    request = types["grpc.reflection.v1.ServerReflectionRequest"]
    ask = daemon.channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        request.SerializeToString,
        types["grpc.reflection.v1.ServerReflectionResponse"].FromString,
    )
    symbols = ("shardplan.v1.Planner.MakePlan", "shardplan.v1.Nothing")
    questions = [request(list_services="*"), *(request(file_containing_symbol=s) for s in symbols)]
    listed, found, missing = ask(iter(questions))
    services = {service.name for service in listed.list_services_response.service}
    assert services >= {method.containing_service.full_name for method in methods().values()}
    files = found.file_descriptor_response.file_descriptor_proto
    files = [descriptor_pb2.FileDescriptorProto.FromString(each) for each in files]
    reflected = message_factory.GetMessages(files, descriptor_pool.DescriptorPool())
    assert "shardplan.v1.PlanRequest" in reflected and missing.error_response.error_code == 5


@needs("grpcurl")
def test_grpcurl_lists_describes_and_calls(start_daemon):
    daemon = start_daemon(listen="127.0.0.1:0")
    grpcurl = ("grpcurl", "-plaintext", daemon.address)
    assert "shardplan.v1.Planner" in run(*grpcurl, "list")
    assert "rpc MakePlan" in run(*grpcurl, "describe")
    assert json.loads(run(*grpcurl, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    assert json.loads(run(*grpcurl, "shardplan.v1.Admin/GetStatus"))["pid"] == daemon.process.pid


@needs("systemd-analyze")
def test_systemd_accepts_the_units_and_finds_the_daemon_confined(build_dir, tmp_path):
    shutil.copy(ROOT / "daemon/packaging/shardpland.socket", tmp_path)
    for name in ("shardpland.service", "shardplan-worker@.service"):
        unit = (build_dir / "daemon/packaging" / name).read_text()
        (tmp_path / name).write_text(re.sub(r"ExecStart=\S*/", f"ExecStart={build_dir}/", unit))
    run("systemd-analyze", "verify", "--man=no", "--recursive-errors=no", *tmp_path.iterdir())
    service = tmp_path / "shardpland.service"
    run("systemd-analyze", "security", "--offline=yes", "--threshold=20", service)


def test_the_sample_config_shows_the_defaults_that_hold(start_daemon, tmp_path):
    sample = (ROOT / "daemon/packaging/shardpland.conf").read_text()
    defaults = re.sub(r"(?m)^#(?=\w)", "", sample.split("are examples")[0])
    (tmp_path / "conf").write_text(defaults)
    assert start_daemon("--config", tmp_path / "conf").status().store.limit_bytes == 1 << 30
