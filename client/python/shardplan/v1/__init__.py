"""The daemon's messages: `from shardplan.v1 import plan_pb2`.

The modules are made from a descriptor set. Unlike generated code, that works with whichever
protobuf release is installed, and does not clash with stubs that a launcher generates itself.
"""

import sys
from pathlib import Path
from types import ModuleType

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from shardplan.v1._compile import DESCRIPTORS, compile_schemas

_PACKAGE = Path(__file__).resolve().parent


def _refresh_in_checkout() -> None:
    if _PACKAGE.parts[-4:-2] != ("client", "python"):
        return
    proto_root = _PACKAGE.parents[3] / "proto"
    compiled = _PACKAGE / DESCRIPTORS
    compiled_at = compiled.stat().st_mtime if compiled.exists() else 0
    if any(path.stat().st_mtime > compiled_at for path in proto_root.glob("shardplan/v1/*.proto")):
        compile_schemas(proto_root, _PACKAGE)


def _load_modules() -> None:
    pool = descriptor_pool.DescriptorPool()
    schemas = descriptor_pb2.FileDescriptorSet.FromString((_PACKAGE / DESCRIPTORS).read_bytes())
    for schema in schemas.file:
        descriptor = pool.AddSerializedFile(schema.SerializeToString())
        name = f"{Path(schema.name).stem}_pb2"
        module = ModuleType(f"{__name__}.{name}")
        vars(module).update(_message_classes(descriptor.message_types_by_name))
        vars(module)["DESCRIPTOR"] = descriptor
        sys.modules[module.__name__] = globals()[name] = module


def _message_classes(descriptors: dict) -> dict[str, type]:
    classes = {}
    for name, descriptor in descriptors.items():
        classes[name] = message_factory.GetMessageClass(descriptor)
        for nested_name, nested in _message_classes(descriptor.nested_types_by_name).items():
            setattr(classes[name], nested_name, nested)
    return classes


_refresh_in_checkout()
_load_modules()
