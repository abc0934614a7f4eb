"""Builds the library for the torch that is installed."""

import functools
import hashlib
import importlib.util
import re
import runpy
import subprocess
import tempfile
from pathlib import Path

from support.programs import BUILD_DIR, ROOT

HERE = Path(__file__).parent
STOOD_IN_FOR = re.compile(r"(__)?cuda[A-Z]|cu[A-Z]|cublas|cudnn|nccl")
# These need no device, and torch needs their real answers.
LEFT_REAL = re.compile(r"CallConfiguration|Error(String|Name)|ncclGetLastError|Version$|^cuFile")
LAUNCHES = re.compile(
    r"Launch(Cooperative)?Kernel|GraphLaunch|Memset|Memcpy(2D|Peer)|LtMatmul$"
    r"|^cublas([SDCZ](?!reate|estroy|et)|Gemm|Dot)"
    r"|^cudnn(Convolution|BatchNormalization|BackendExecute)"
)
WAITS = re.compile(r"(Device|Stream|Event)Synchronize")


@functools.cache
def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def _torch_version():
    return runpy.run_path(str(_torch_folder() / "version.py"))


def why_unavailable():
    """None if the null GPU can run."""
    cuda = _torch_version()["cuda"]
    if not (cuda or "").startswith("13."):
        return f"the null GPU needs a torch built for CUDA 13, and this one has {cuda or 'no CUDA'}"
    return None


def _symbols(*arguments):
    listing = subprocess.run(["nm", *arguments], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"^[0-9a-f ]{16} \w (\w+)", listing, re.MULTILINE))


def _plain_function(name):
    counted = "launch" if LAUNCHES.search(name) else "sync" if WAITS.search(name) else None
    return f"int {name}(void) {{ return {f'null_gpu_{counted}()' if counted else 'SUCCESS'}; }}\n"


def _compile(output, *sources):
    # Under the driver's name, it is also what dlopen finds.
    options = ["-O1", "-shared", "-fPIC", "-D_GNU_SOURCE", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *options, f"-I{ROOT}", "-o", output, *sources], check=True)


def build():
    """The library's path. Whatever torch imports and the C files lack succeeds and does nothing."""
    sources = sorted(HERE.glob("*.c"))
    texts = [each.read_text() for each in (*sources, HERE / "null_gpu.h", Path(__file__))]
    digest = hashlib.sha256(repr([_torch_version()["__version__"], texts]).encode()).hexdigest()
    library = BUILD_DIR / f"null_gpu-{digest[:16]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=BUILD_DIR) as folder:
            made, rest = Path(folder, "made.so"), Path(folder, "rest.c")
            _compile(made, *sources)
            wanted = _symbols("-D", "--undefined-only", *_torch_folder().glob("lib/*.so"))
            lacking = sorted(wanted - _symbols("-D", "--defined-only", made))
            names = [n for n in lacking if STOOD_IN_FOR.match(n) and not LEFT_REAL.search(n)]
            header = '#include "tests/null_gpu/null_gpu.h"\n'
            rest.write_text(header + "".join(map(_plain_function, names)))
            _compile(made, *sources, rest)
            made.rename(library)
    return library
