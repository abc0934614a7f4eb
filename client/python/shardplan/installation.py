"""Where the programs are, and the commands that pip puts on the path for them.

Every command starts here, so this file imports next to nothing.
"""

import os
import signal
import sys
from importlib.machinery import PathFinder

_PACKAGE = os.path.dirname(os.path.realpath(__file__))
BUNDLED = os.path.join(_PACKAGE, "programs")
_CHECKOUT_BUILD = os.path.normpath(os.path.join(_PACKAGE, "../../../build"))


def find_program(name: str, search_path: bool = True) -> str | None:
    """One of shardplan's programs: this package's own, on PATH, or built in its checkout."""
    for folder in (BUNDLED, *(os.get_exec_path() if search_path else ()), _CHECKOUT_BUILD):
        program = os.path.join(folder, name)
        if os.path.isfile(program) and os.access(program, os.X_OK):
            return program
    return None


def ucx_setting() -> dict[str, str]:
    """Tells the programs where the extra `ucx` is. Without the extra, it names the place that pip
    would give it, so that a daemon which is already running finds it later."""
    found = PathFinder.find_spec("libucx")
    if found and found.origin:
        folder = os.path.dirname(found.origin)
    else:
        folder = os.path.join(os.path.dirname(_PACKAGE), "libucx")
    return {"SHARDPLAN_UCX_FOLDER": os.environ.get("SHARDPLAN_UCX_FOLDER") or f"{folder}/lib"}


def program_environment() -> dict[str, str]:
    """This process's, and what a program should know of the Python that it was installed for."""
    python = os.environ.get("SHARDPLAN_PYTHON") or sys.executable
    return {**os.environ, **ucx_setting(), "SHARDPLAN_PYTHON": python}


def _become(name: str) -> None:
    # Not from PATH, where the name stands for this very command.
    program = find_program(name, search_path=False)
    if program is None:
        sys.exit(
            f"{name}: the program is not in {BUNDLED}. Install shardplan again, or after "
            "`pip install -e`, run `./dev build` in the checkout"
        )
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, [program, *sys.argv[1:]], program_environment())
    except OSError as error:
        sys.exit(f"{name}: cannot run {program}: {error.strerror}")


def run_cli() -> None:
    _become("shardplan")


def run_daemon() -> None:
    _become("shardpland")


def run_worker() -> None:
    _become("shardplan-worker")
