"""The command line itself, and the private daemon."""

import json
import os
import re
import shutil
import stat
import subprocess
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.programs import ROOT, Cli, methods, wait_until


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "no command"),
        ("plna", "did you mean 'plan'"),
        ("cache", "needs a subcommand"),
        ("cache lsit", "did you mean 'cache list'"),
        ("cache show", "needs KEY"),
        ("status now", "unexpected argument 'now'"),
        ("status --jsno", "did you mean '--json'"),
        ("status --json=yes", "takes no value"),
        ("cache list --kind --json", "--kind needs a value"),
        ("route --shape 8", "needs --mesh"),
    ],
)
def test_misuse_is_exit_status_2(cli, line, said):
    done = cli(*line.split(), status=2)
    assert said in done.stderr and not done.stdout


def test_options_go_anywhere_and_in_either_form(daemon):
    for line in ("--server A --json cache list", "cache --server=A list --JSON --kind=Plan"):
        words = [word.replace("A", daemon.address) for word in line.split()]
        assert Cli()(*words).stdout.startswith("[")


def test_help_needs_no_daemon():
    cli = Cli("unix:/nonexistent")
    assert "cache export" in cli("--help").stdout and "cache list" in cli("cache", "-h").stdout
    assert cli("help", "plan").stdout == cli("plan", "x", "--help").stdout
    assert cli("--version").stdout.startswith("shardplan 0.")


def test_output_that_cannot_be_written_is_an_error(cli):
    with open("/dev/full", "w") as full:
        done = cli("status", status=1, capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert "No space" in done.stderr


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("pla", "plan"), ("cache ex", "export"), ("route --sh", "--shape"), ("plan mod", "")],
)
def test_bash_completes_commands_and_options(cli, typed, offered):
    script = f"COMP_WORDS=(shardplan {typed}); COMP_CWORD={len(typed.split())}; _shardplan"
    script = f'{cli("manual", "bash").stdout}{script}; echo "${{COMPREPLY[@]}}"'
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == offered


@pytest.fixture
def home():
    with tempfile.TemporaryDirectory(prefix="sp") as folder:
        yield Path(folder)


@pytest.fixture
def private(home):
    started = []

    def make(cache=home, **environment):
        started.append(Cli(XDG_CACHE_HOME=cache, XDG_CONFIG_HOME=home, **environment))
        return started[-1]

    yield make
    for each in started:
        each("daemon", "stop")


def test_commands_at_once_start_one_private_daemon_closed_to_others(private, home):
    cli = private()
    with ThreadPoolExecutor(8) as pool:
        pids = set(pool.map(lambda _: cli.json("status")["pid"], range(8)))
    assert len(pids) == 1
    socket = Path(cli.json("daemon", "start")["address"].removeprefix("unix:"))
    for path in (socket, socket.parent, home / "shardplan/cache.db"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    assert [cli.json("daemon", "stop")["stopped"] for _ in range(2)] == [True, False]


def test_the_private_daemon_exits_when_idle_and_its_cache_stays(private, home, models):
    cli = private(SHARDPLAN_IDLE_SECONDS="0.3")
    plan = ("plan", models / "mlp.pt2", "--mesh", "2")
    assert not cli.json(*plan)["cached"]
    wait_until(lambda: not (home / "shardplan/daemon.sock").exists(), "an idle exit")
    assert cli.json(*plan)["cached"]


def test_a_killed_private_daemon_is_replaced(private):
    cli = private()
    first = cli.json("status")["pid"]
    os.kill(first, 9)
    wait_until(lambda: not Path(f"/proc/{first}/exe").exists(), "its death")
    assert cli.json("status")["pid"] != first


def test_a_private_daemon_is_replaced_once_its_program_is(private, home, build_dir):
    cli = private()
    for name in ("shardplan", "shardpland"):
        shutil.copy(build_dir / name, home)
    first = cli.json("status", executable=home / "shardplan")["pid"]
    assert cli.json("status")["pid"] == first
    (home / "shardpland").unlink()
    assert cli.json("status")["pid"] != first


def test_a_cache_folder_may_have_any_name(private, home):
    for name in ("x" * 150, "with space, 100% ünï?#"):
        status = private(home / name).json("status")
        assert status["store"]["path"] == str(home / name / "shardplan/cache.db")


def test_the_private_daemon_reads_a_config_file_and_reports_its_faults(private, home):
    cli, config = private(), home / "shardplan/shardpland.conf"
    config.parent.mkdir()
    config.write_text("cache-sise = 2MiB\n")
    assert "line 1: unknown setting" in cli.error("status", status=3)
    config.write_text("cache-size = 2MiB\n")
    assert cli.json("status")["store"]["limit_bytes"] == 2 << 20


def test_the_c_example_plans_through_the_library(daemon, build_dir, models, pb):
    plan = daemon.cli.json("plan", models / "mlp.pt2", "--mesh", "2x4")
    printed = subprocess.check_output(
        [build_dir / "client/examples/plan", models / "mlp.pt2", "fc1.weight", "fc9"],
        env={**os.environ, "SHARDPLAN_SERVER": daemon.address},
        text=True,
    ).splitlines()
    key, seconds = re.fullmatch(r"(\w{64}): (\S+) s a step", printed[0]).groups()
    assert float(seconds) == pytest.approx(plan["step_seconds"], rel=1e-5)
    assert daemon.call("Planner/GetPlan", pb.GetPlanRequest(key=key)).plan.key == key
    assert printed[1:] == [f"fc1.weight: {plan['parameters']['fc1.weight']}", "fc9: no such tensor"]


def test_the_manual_names_every_command_method_and_setting(cli, build_dir):
    reference = (ROOT / "docs/reference.md").read_text()
    commands = re.findall(r"(?m)^### .*\n", cli("manual", "markdown").stdout)
    assert [name for name in [*commands, *methods()] if name not in reference] == []
    operating = (ROOT / "docs/operating.md").read_text()
    usage = subprocess.check_output([build_dir / "shardpland", "--help"], text=True)
    settings = re.findall(r"(?m)^  --(\S+)", usage)[1:]
    assert settings and [name for name in settings if f"`{name}`" not in operating] == []


def test_a_name_cannot_break_a_line_or_reach_the_terminal(cli, models, tmp_path):
    name, shown = "x\nforged\x1b[2J", r"x\x0aforged\x1b[2J"
    meta = {"shape": [{"value": 4}], "dtype": "float32"}
    relu = {"name": f"{name}2", "op": "aten.relu.default", "results": [{"name": f"{name}2"}]}
    body = {
        "inputs": [{"name": name, "kind": "USER", "meta": meta}],
        "nodes": [{**relu, "arguments": [{"item": {"tensor": name}}]}],
        "outputs": [{"tensor": f"{name}2"}],
    }
    graph, plan = tmp_path / "graph.json", tmp_path / "plan.json"
    graph.write_text(json.dumps({"bodies": [body]}))
    outputs = [
        cli("plan", graph, "--mesh", "2", "-o", plan).stdout,
        cli("explain", plan, "--node", f"{name}2").stdout,
        cli("meta", graph).stdout,
        cli.error("plan", tmp_path / name, "--mesh", "2"),
        cli.error("cache", "show", name),
    ]
    for output in outputs:
        assert shown in output and "\nforged" not in output and "\x1b" not in output


@pytest.mark.parametrize(
    ("member", "said"),
    [
        ("m/data/aotinductor/model/c.wrapper.so", "an AOTInductor package"),
        ("m/constants.pkl", "torch.jit.save"),
        ("m/version", "from torch.save"),
    ],
)
def test_another_archive_of_pytorch_is_named_for_what_it_is(cli, tmp_path, member, said):
    with zipfile.ZipFile(tmp_path / "m.pt2", "w") as archive:
        archive.writestr("m/data.pkl", "")
        archive.writestr(member, "")
    assert said in cli.error("plan", tmp_path / "m.pt2", "--mesh", "2")


def test_a_small_size_without_a_unit_gets_a_hint(cli, models):
    plan = ("plan", models / "mlp.pt2", "--mesh", "2", "--memory")
    assert "did you mean 80GiB?" in cli.error(*plan, "80")
    assert "did you mean" not in cli.error(*plan, "80B")
