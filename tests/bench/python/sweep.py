"""Every architecture of the zoo under a random plan on 2 ranks, as a Markdown table.

PYTHONPATH=client/python:tests/client/python .venv/bin/python tests/bench/python/sweep.py [GLOB...]
"""

import argparse
import collections
import fnmatch
import os
import sys

import zoo
from ranks import RankError, Ranks, device_mesh
from sweeping import sweep_one


def on_rank(name, seed):
    return sweep_one(name, device_mesh((2,)), seed)


def row_of(ranks, name, seed):
    try:
        return max(
            ranks.run(on_rank, name, seed, timeout=240), key=lambda r: r["verdict"] != "same"
        )
    except RankError as error:
        print(error, file=sys.stderr)
        why = str(error).strip().splitlines()[-1]
        return {"name": name, "kind": zoo.NAMES[name], "verdict": "crashed", "why": why}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    names = [n for n in zoo.NAMES if any(fnmatch.fnmatch(n, glob) for glob in options.globs)]
    verdicts = collections.Counter()
    print("| Architecture | Kind | Gradients | Error | Opaque flops | Why |")
    print("|---|---|---|---|---|---|")
    with Ranks(2, preload=["transformers.modeling_utils"]) as ranks:
        for index, name in enumerate(names):
            row = row_of(ranks, name, options.seed * 1000 + index)
            verdicts[row["verdict"]] += 1
            error = "" if row.get("error") is None else f"{row['error']:.0e}"
            share = "" if row.get("share") is None else f"{row['share']:.0%}"
            why = " ".join(row["why"].replace("|", "/").split())
            print(
                f"| {name} | {row['kind']} | {row['verdict']} | {error} | {share} | {why} |",
                flush=True,
            )
    print(f"\n{', '.join(f'{count} {verdict}' for verdict, count in verdicts.items())}")
    return int(bool(verdicts["wrong"] or verdicts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
