"""What `pip install` gives, and what it says when it cannot."""

import json
import os
import re
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import build_package
from support.programs import BUILD_DIR, ROOT
from support.samples import THOROUGH

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def run(*command, status=0, env=None, **keywords):
    done = subprocess.run(
        list(map(str, command)),
        env={**os.environ, **(env or {})},
        **{"capture_output": True, "text": True, "timeout": 3000, **keywords},
    )
    assert done.returncode == status, f"{done.stdout}{done.stderr}"
    return done


def backend(hook, source, target, **keywords):
    """Calls the build backend as pip would."""
    call = f"from setuptools import build_meta; build_meta.{hook}({str(target)!r})"
    return run(sys.executable, "-c", call, cwd=source, **keywords)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The source distribution, unpacked."""
    folder = tmp_path_factory.mktemp("source")
    backend("build_sdist", ROOT, folder)
    run("tar", "-x", "-f", *folder.glob("*.tar.gz"), "-C", folder)
    return next(path for path in folder.iterdir() if path.is_dir())


class Installed:
    """Runs an installation's commands, with no other shardplan in sight."""

    def __init__(self, folder, *what, **keywords):
        self.site = folder / "site"
        run(*PIP, "install", "--no-compile", "--target", self.site, *what, **keywords)
        self.environment = {
            "PATH": str(self.site / "bin"),
            "PYTHONPATH": str(self.site),
            "XDG_CACHE_HOME": str(folder),
            "SHARDPLAN_UCX_FOLDER": "",
        }

    def __call__(self, *command, env=None, **keywords):
        return run(*command, env={**self.environment, **(env or {})}, **keywords)

    def plans_with_its_own_daemon(self, models):
        try:
            asked = self("shardplan", "plan", models / "mlp.pt2", "--mesh=4", "--json")
            status = json.loads(self("shardplan", "status", "--json").stdout)
            program = Path(f"/proc/{status['pid']}/exe").resolve()
        finally:
            self("shardplan", "daemon", "stop")
        assert json.loads(asked.stdout)["step_seconds"] > 0
        assert program == self.site / "shardplan/programs/shardpland"


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    built = {"SHARDPLAN_PROGRAMS": str(BUILD_DIR)}
    return Installed(tmp_path_factory.mktemp("installed"), *OFFLINE, source, env=built)


def test_the_command_plans_with_the_daemon_that_came_with_it(installed, models):
    installed.plans_with_its_own_daemon(models)


@pytest.mark.parametrize("command", ["shardplan", "shardpland", "shardplan-worker"])
def test_a_command_imports_no_library(installed, command):
    done = installed(command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.stdout == run(BUILD_DIR / command, "--help").stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "shardplan.installation" in imported
    assert not imported & {"torch", "numpy", "grpc", "google.protobuf"}


def test_the_program_calls_the_python_that_it_was_installed_for(installed, tmp_path):
    (tmp_path / "torch.py").write_text("import sys; sys.exit(f'I am {sys.executable}')")
    path = {"PYTHONPATH": f"{installed.site}:{tmp_path}"}
    said = installed("shardplan", "calibrate", env=path, status=1).stderr
    assert said == f"I am {sys.executable}\n"
    other = {"SHARDPLAN_PYTHON": "/no/python"}
    assert "/no/python" in installed("shardplan", "calibrate", env=other, status=1).stderr


def test_the_program_ends_quietly_when_its_reader_has_gone(installed):
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"capture_output": False, "stdout": writer, "stderr": subprocess.PIPE}
    assert not installed("shardplan", "--help", status=-signal.SIGPIPE, **streams).stderr
    os.close(writer)


def test_the_programs_are_told_where_the_extra_puts_ucx(installed, tmp_path):
    ask = (
        "from shardplan.installation import *; print(program_environment()['SHARDPLAN_UCX_FOLDER'])"
    )
    command = (sys.executable, "-S", "-c", ask)
    assert installed(*command).stdout == f"{installed.site}/libucx/lib\n"
    (tmp_path / "libucx").mkdir()
    (tmp_path / "libucx/__init__.py").touch()
    elsewhere = {"PYTHONPATH": f"{installed.site}:{tmp_path}"}
    assert installed(*command, env=elsewhere).stdout == f"{tmp_path}/libucx/lib\n"


def test_the_client_alone_has_no_programs_and_hides_none(source, tmp_path):
    backend("build_wheel", source, tmp_path, env={"SHARDPLAN_PROGRAMS": "none"})
    names = zipfile.ZipFile(next(tmp_path.glob("*-py3-none-any.whl"))).namelist()
    assert "shardplan/v1/schemas.binpb" in names
    assert not [name for name in names if "/programs/" in name or "entry_points" in name]


def test_a_build_names_all_that_is_missing_and_nothing_else(source, tmp_path):
    for need in build_package.LIBRARIES:
        if (name := need.name.split()[0]) != "grpc":
            version = "1.12" if name == "ucx" else "99"
            (tmp_path / f"{name}.pc").write_text(f"Name: x\nDescription: x\nVersion: {version}\n")
    lacking = {"PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": "", "CC": "no-cc"}
    said = backend("build_wheel", source, tmp_path, env=lacking, status=1).stderr
    assert "Not found: no-cc, grpc, ucx >= 1.13\n" in said
    assert "apt-get install gcc libc6-dev libgrpc-dev libucx-dev\n" in said
    assert "conda-forge c-compiler libgrpc ucx\n" in said
    assert "SHARDPLAN_PROGRAMS=none" in said


def test_the_source_distribution_configures_with_just_the_listed_libraries(source, tmp_path):
    run("meson", "setup", "-Dtests=false", "-Dcuda=disabled", tmp_path, source)
    found = json.loads((tmp_path / "meson-info/intro-dependencies.json").read_text())
    listed = {need.name.split()[0] for need in build_package.LIBRARIES}
    assert {each["name"] for each in found} - {"threads", "dl", "iconv"} == listed


def test_dev_and_the_manual_install_what_a_build_asks_for():
    needs = build_package.TOOLS + build_package.LIBRARIES
    for_dev = re.search(r"BUILD_PACKAGES=\((.*?)\)", (ROOT / ".ci/common.sh").read_text(), re.S)[1]
    assert {name for need in needs for name in need.debian.split()} <= set(for_dev.split())
    manual = (ROOT / "docs/installing.md").read_text()
    for_conda = re.search(r"conda install -c conda-forge (.*?[^\\])\n", manual, re.S)[1]
    assert {need.conda for need in needs} == set(for_conda.split()) - {"\\"}


@pytest.mark.skipif(not THOROUGH, reason="it compiles everything")
def test_an_install_from_source_builds_the_programs(source, tmp_path, models):
    quick = {"SHARDPLAN_MESON_ARGS": "-Doptimization=0 -Dcuda=disabled"}
    Installed(tmp_path, "--no-deps", source, env=quick).plans_with_its_own_daemon(models)


@pytest.mark.skipif(not THOROUGH, reason="it downloads its tools, and patches 60 libraries")
def test_the_wheel_needs_only_the_libraries_of_every_linux(tmp_path, models):
    run("bash", ROOT / ".ci/wheel", BUILD_DIR, tmp_path)
    installed = Installed(tmp_path, "--no-deps", *tmp_path.glob("*manylinux_2_34*.whl"))
    installed.plans_with_its_own_daemon(models)
    linked = run("ldd", *(installed.site / "shardplan/programs").iterdir()).stdout
    outside = set(re.findall(rf"(lib[\w+]+)\S* => (?!{re.escape(str(installed.site))})", linked))
    assert outside <= {"libc", "libm", "libz", "libstdc++", "libgcc_s"}
