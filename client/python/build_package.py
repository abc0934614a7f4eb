"""The build steps that compile proto/ into the package, and put the programs in it."""

import os
import runpy
import shutil
from pathlib import Path

from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

COMPILER = "client/python/shardplan/v1/_compile.py"
# A folder of built programs, for a wheel that needs no other installation.
PROGRAMS = os.environ.get("SHARDPLAN_PROGRAMS")


class BuildWithSchemas(build_py):
    def run(self) -> None:
        super().run()
        compile_schemas = runpy.run_path(COMPILER)["compile_schemas"]
        compile_schemas(Path("proto"), Path(self.build_lib, "shardplan", "v1"))
        bundled = Path(self.build_lib, "shardplan", "programs")
        shutil.rmtree(bundled, ignore_errors=True)
        if PROGRAMS:
            shutil.copytree(PROGRAMS, bundled)

    def get_source_files(self) -> list[str]:
        """What a source distribution needs."""
        schemas = map(str, Path("proto").glob("shardplan/v1/*.proto"))
        return [*super().get_source_files(), "client/python/build_package.py", *schemas]


class WheelForAnyPython(bdist_wheel):
    """Programs tie a wheel to a platform, but not to a Python."""

    def finalize_options(self) -> None:
        self.distribution.has_ext_modules = lambda: bool(PROGRAMS)
        super().finalize_options()

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]
