"""Compiles the .proto files. The package's build runs this file too, so it stands alone."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

DESCRIPTORS = "schemas.binpb"


def compile_schemas(proto_root: Path, target: Path) -> None:
    """Writes the descriptor set and the type stubs into `target`, each file atomically."""
    has_tools = importlib.util.find_spec("grpc_tools") is not None
    protoc = [sys.executable, "-m", "grpc_tools.protoc"] if has_tools else ["protoc"]
    schemas = sorted(map(str, proto_root.glob("shardplan/v1/*.proto")))
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target) as scratch:
        descriptors = Path(scratch, DESCRIPTORS)
        outputs = [f"--descriptor_set_out={descriptors}", f"--pyi_out={scratch}"]
        subprocess.run(
            [*protoc, f"-I{proto_root}", "--include_imports", *outputs, *schemas], check=True
        )
        for written in (*Path(scratch).rglob("*.pyi"), descriptors):
            written.replace(target / written.name)
