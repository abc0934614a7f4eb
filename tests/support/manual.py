"""Runs the commands that a page of the manual shows, and compares or rewrites their output.

A `console` block holds commands, each after "$ ", and what they print. A paragraph of output is
shown if the page has one that starts with the same word, and "..." stands for the others, and for
the time that a command took. A block that follows the words "as `NAME`:" is saved as
that file.

`./dev manual [PAGE...]` runs this file, which rewrites the pages.
"""

import itertools
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from support.programs import BUILD_DIR, ROOT, Cli, Daemon

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```console" in page.read_text()
]
REFERENCE = ROOT / "docs/reference.md"
BLOCK = re.compile(r"(?:as\s`(?P<file>[^`]+)`:\n\n)?```(?P<kind>\w+)\n(?P<body>.*?)```", re.S)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.M)
NUMBER = re.compile(r"(?<![\w.])(\d[\d,]*(?:\.\d+)?)(%?)(?!\w)")
PLAN_KEY = re.compile(r"(?<=^Plan )\w{12}", re.M)
TIME_TAKEN = re.compile(r"(?<= in )[\d.]+ [mu]?s$", re.M)
TOLERANCE = 0.05


def excerpt(printed, shown):
    """The paragraphs of `printed` that `shown` has; all, if that leaves out none."""
    paragraphs = printed.strip("\n").split("\n\n")
    if "\n...\n" not in f"\n{shown}":
        return "\n\n".join(paragraphs) + "\n"
    wanted = {part.split()[0] for part in shown.split("\n\n") if part.strip()}
    kept = [
        paragraph if index == 0 or paragraph.split()[0] in wanted else "..."
        for index, paragraph in enumerate(paragraphs)
    ]
    return "\n\n".join(paragraph for paragraph, _ in itertools.groupby(kept)) + "\n"


def says_the_same(printed, shown):
    """The same words, and nearly the same numbers, so that prices may change a little."""
    texts = [PLAN_KEY.sub("", text) for text in (printed, shown)]
    if NUMBER.sub("#", texts[0]).split() != NUMBER.sub("#", texts[1]).split():
        return False
    return all(
        math.isclose(
            *(float(number.replace(",", "")) for number in (new, old)),
            rel_tol=TOLERANCE,
            abs_tol=1 if percent else 0,
        )
        for (new, percent), (old, _) in zip(*map(NUMBER.findall, texts), strict=True)
    )


def as_printed_now(page, keep_if=None):
    """The page's text with today's output, but for that which `keep_if(printed, shown)` accepts."""
    with Daemon() as daemon, tempfile.TemporaryDirectory() as folder:
        for name in ("client", "tests"):
            Path(folder, name).symlink_to(ROOT / name)
        programs = BUILD_DIR, Path(sys.executable).parent, os.environ["PATH"]
        environment = os.environ | {
            "PATH": os.pathsep.join(map(str, programs)),
            "PYTHONPATH": str(ROOT / "client/python"),
            "SHARDPLAN_PYTHON": sys.executable,
            "SHARDPLAN_SERVER": daemon.address,
            "XDG_CACHE_HOME": folder,
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": "lo",
        }

        def run(found):
            command, shown = found.groups()
            keywords = {"cwd": folder, "env": environment, "text": True, "timeout": 900}
            done = subprocess.run(["bash", "-c", command], capture_output=True, **keywords)
            assert done.returncode == 0, f"{page.name}: {command}\n{done.stderr}"
            printed = excerpt(TIME_TAKEN.sub("...", done.stdout), shown)
            return f"$ {command}\n{shown if keep_if and keep_if(printed, shown) else printed}"

        def follow(block):
            if block["file"]:
                path = Path(folder, block["file"])
                path.parent.mkdir(exist_ok=True)
                path.write_text(block["body"])
            return COMMAND.sub(run, block[0]) if block["kind"] == "console" else block[0]

        return BLOCK.sub(follow, page.read_text())


def reference_now():
    """With the commands and options that the program has today."""
    text, commands = REFERENCE.read_text(), Cli()("manual", "markdown").stdout.strip()
    start, end = text.index("-->\n"), text.index("\n## RPCs")
    return f"{text[:start]}-->\n\n{commands}\n{text[end:]}"


if __name__ == "__main__":
    for each in [Path(name).resolve() for name in sys.argv[1:]] or [REFERENCE, *PAGES]:
        each.write_text(reference_now() if each == REFERENCE else as_printed_now(each))
