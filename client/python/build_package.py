"""The build steps that compile proto/ into the package, and put the programs in it.

$SHARDPLAN_PROGRAMS says where the programs come from. Unset, they are built here. It may name a
folder that Meson has built them in, or be `none`, for the Python client alone.
"""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.command.egg_info import egg_info

COMPILER = "client/python/shardplan/v1/_compile.py"
PROGRAMS = os.environ.get("SHARDPLAN_PROGRAMS", "")
CLIENT_ONLY = PROGRAMS == "none"
BUILT = (
    "shardplan",
    "shardpland",
    "shardplan-worker",
    "gpu/libshardplan-engine.so.0",
    "client/lib/checkpoint/libshardplan-checkpoint.so.0",
)
BUILT_WITH_NVCC = "shardplan-cuda-test"
C_FOLDERS = ("base", "client/cli", "client/lib", "daemon", "gpu", "proto", "store")
OTHER_SOURCES = (
    "client/examples/*.c",
    "client/examples/meson.build",
    "client/meson.build",
    "client/python/build_package.py",
    "meson*",
    "tests/gpu/cuda_test.cu",
    "tests/gpu/kernel_cases.h",
)
OTHER_WAYS = (
    "A built wheel needs no compiler. For the Python client alone, which uses the daemon at "
    "$SHARDPLAN_SERVER or the programs on PATH, install with SHARDPLAN_PROGRAMS=none."
)


class Need(NamedTuple):
    name: str
    debian: str
    conda: str


TOOLS = (
    Need(shlex.split(os.environ.get("CC") or "cc")[0], "gcc libc6-dev", "c-compiler"),
    Need(os.environ.get("PKG_CONFIG") or "pkg-config", "pkgconf", "pkg-config"),
    Need("protoc", "protobuf-compiler libprotobuf-dev", "libprotobuf"),
    Need("protoc-gen-c", "protobuf-c-compiler", "protobuf-c"),
)
# By their names in pkg-config.
LIBRARIES = (
    Need("grpc", "libgrpc-dev", "libgrpc"),
    Need("libcrypto", "libssl-dev", "openssl"),
    Need("libprotobuf-c", "libprotobuf-c-dev", "protobuf-c"),
    Need("libsodium", "libsodium-dev", "libsodium"),
    Need("libuv >= 1.44", "libuv1-dev", "libuv"),
    Need("libxxhash >= 0.8", "libxxhash-dev", "xxhash"),
    Need("libzip", "libzip-dev", "libzip"),
    Need("sqlite3 >= 3.35", "libsqlite3-dev", "libsqlite"),
    Need("ucx >= 1.13", "libucx-dev", "ucx"),
    Need("yajl", "libyajl-dev", "yajl"),
    Need("zlib", "zlib1g-dev", "zlib"),
)


def find_missing() -> list[Need]:
    missing = [tool for tool in TOOLS if not shutil.which(tool.name)]
    pkg_config = TOOLS[1]
    for library in LIBRARIES:
        question = [pkg_config.name, "--exists", library.name]
        if pkg_config in missing or subprocess.run(question, check=False).returncode:
            missing.append(library)
    return missing


def check_needs() -> None:
    """Meson would stop at the first that is missing, and name no package."""
    if sys.platform != "linux":
        sys.exit(f"shardplan's programs run on Linux only.\n{OTHER_WAYS}")
    if missing := find_missing():
        sys.exit(
            f"cannot build shardplan's programs. Not found: {', '.join(n.name for n in missing)}\n"
            f"  as root on Debian:  apt-get install {' '.join(n.debian for n in missing)}\n"
            "  without root:       conda install -c conda-forge "
            f"{' '.join(dict.fromkeys(n.conda for n in missing))}\n{OTHER_WAYS}"
        )


def build_programs(folder: str) -> None:
    options = ["-Dtests=false", *shlex.split(os.environ.get("SHARDPLAN_MESON_ARGS", ""))]
    meson = [sys.executable, "-m", "mesonbuild.mesonmain"]
    for step in (["setup", *options, folder], ["compile", "-C", folder]):
        if subprocess.run([*meson, *step], check=False).returncode:
            sys.exit(
                f"cannot build shardplan's programs: `meson {step[0]}` failed, as shown above. "
                "If nvcc is the cause, install with SHARDPLAN_MESON_ARGS=-Dcuda=disabled.\n"
                f"{OTHER_WAYS}"
            )


def copy_programs(build: Path, target: Path) -> None:
    target.mkdir()
    for name in (*BUILT, BUILT_WITH_NVCC):
        if (build / name).exists():
            copy = shutil.copy(build / name, target)
            if shutil.which("strip"):
                subprocess.run(["strip", "--strip-unneeded", copy], check=True)
        elif name in BUILT:
            sys.exit(f"{build / name} is missing: SHARDPLAN_PROGRAMS must name a finished build")


class BuildWithPrograms(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "shardplan")
        # Modules that have since been deleted would be packed again.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        runpy.run_path(COMPILER)["compile_schemas"](Path("proto"), package / "v1")
        if CLIENT_ONLY or self.editable_mode:
            return
        if PROGRAMS:
            copy_programs(Path(PROGRAMS), package / "programs")
            return
        check_needs()
        with tempfile.TemporaryDirectory(prefix="shardplan-build-") as folder:
            build_programs(folder)
            copy_programs(Path(folder), package / "programs")

    def get_source_files(self) -> list[str]:
        """What a source distribution needs."""
        patterns = (*(f"{folder}/**/*" for folder in C_FOLDERS), *OTHER_SOURCES)
        paths = (path for pattern in patterns for path in Path().glob(pattern))
        return [*super().get_source_files(), *(str(path) for path in paths if path.is_file())]


class MetadataWithCommands(egg_info):
    """Commands without programs would hide those of the Debian package."""

    def run(self) -> None:
        if CLIENT_ONLY:
            self.distribution.entry_points = {}
        super().run()


class WheelForAnyPython(bdist_wheel):
    """Programs tie a wheel to a platform, but not to a Python."""

    def finalize_options(self) -> None:
        self.distribution.has_ext_modules = lambda: not CLIENT_ONLY
        super().finalize_options()

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]
