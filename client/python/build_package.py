"""The build step that compiles proto/ into the package."""

import runpy
from pathlib import Path

from setuptools.command.build_py import build_py

COMPILER = "client/python/shardplan/v1/_compile.py"


class BuildWithSchemas(build_py):
    def run(self) -> None:
        super().run()
        compile_schemas = runpy.run_path(COMPILER)["compile_schemas"]
        compile_schemas(Path("proto"), Path(self.build_lib, "shardplan", "v1"))

    def get_source_files(self) -> list[str]:
        """What a source distribution needs."""
        schemas = map(str, Path("proto").glob("shardplan/v1/*.proto"))
        return [*super().get_source_files(), "client/python/build_package.py", *schemas]
