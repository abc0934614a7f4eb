"""The daemon's time to trace, chunk and partition, the last beside torch.fx.

PYTHONPATH=tests:client/python python tests/bench/analysis_speed.py [PART...] [--fx MODEL]
"""

import argparse
import json
import random
import time

from support.programs import ROOT, Daemon, messages

MODELS = ROOT / "tests/data/models"
ROUNDS = 7


def best(daemon, command, model, *options):
    arguments = command, MODELS / f"{model}.pt2", "--no-cache", *options
    answers = [daemon.cli.json(*arguments) for _ in range(ROUNDS)]
    return min(answers, key=lambda answer: answer["analysis_seconds"])


def trace(daemon, _):
    for model in ("gpt2", "llama3-8b", "llama3-70b"):
        answer = best(daemon, "trace", model)
        seconds, tensors = answer["analysis_seconds"], len(answer["tensors"])
        print(f"trace {model}: {seconds * 1e3:.1f} ms, {seconds / tensors * 1e6:.1f} us a tensor")


def chunk(daemon, _):
    for memory in ("16GiB", "4GiB", "1GiB", "128MiB"):
        answer = best(daemon, "chunk", "llama3-8b", "--memory", memory)
        print(f"chunk llama3-8b to {memory}: {answer['analysis_seconds'] * 1e3:.1f} ms")
    start = time.perf_counter()
    daemon.cli.error("chunk", MODELS / "llama3-8b.pt2", "--memory", "1MiB")
    print(f"the whole command, refusing 1MiB: {(time.perf_counter() - start) * 1e3:.0f} ms")


def partition(daemon, options):
    cases = map(json.loads, (MODELS / "partition.jsonl").read_text().splitlines())
    for case in (case for case in cases if case["model"].startswith("llama")):
        model, ops = case["model"], case["unsupported"]
        answer = best(
            daemon, "partition", model, "--allow-single-node", "--unsupported", ",".join(ops)
        )
        seconds = answer["analysis_seconds"]
        line = f"{model} without {ops[0]}: {len(answer['partitions'])} in {seconds * 1e3:.2f} ms"
        if model in options.fx:
            count, theirs = time_fx(model, ops)
            line += f"; torch.fx {count} in {theirs:.1f} s, {theirs / seconds:.0f} times as long"
        print(line, flush=True)


def time_fx(model, unsupported):
    import torch

    from client.analysis.fx_peer import fx_partitions

    module = torch.export.load(MODELS / f"{model}.pt2").graph_module
    start = time.process_time()
    return len(fx_partitions(module, unsupported, True)), time.process_time() - start


def large(daemon, _):
    pb, rng = messages(), random.Random(0)
    meta = {"shape": [{"value": 64}, {"value": 64}], "dtype": "float32"}
    for count in (25_000, 100_000, 400_000):
        body = pb.Body(inputs=[{"name": "n0", "meta": meta}], outputs=[{"tensor": f"n{count}"}])
        for n in range(1, count + 1):
            operands = n - 1, rng.randrange(max(0, n - 50), n)
            body.nodes.add(
                op="aten.mul.Tensor" if rng.random() < 0.2 else "aten.add.Tensor",
                arguments=[{"item": {"tensor": f"n{operand}"}} for operand in operands],
                results=[{"name": f"n{n}"}],
            )
        asked = {"graph": pb.Graph(bodies=[body]), "no_cache": True}
        requests = {
            "Partition": pb.PartitionRequest(unsupported=["aten.mul"], **asked),
            "Trace": pb.TraceRequest(**asked),
        }
        for name, request in requests.items():
            seconds = daemon.call(f"Analysis/{name}", request).analysis_seconds
            print(f"{name.lower()} {count} nodes: {seconds * 1e3:.0f} ms")


def main():
    parts = {part.__name__: part for part in (trace, chunk, partition, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--fx", action="append", default=[], help="also run torch.fx on this model")
    options = parser.parse_args()
    with Daemon() as daemon:
        for name in options.parts:
            parts[name](daemon, options)


if __name__ == "__main__":
    main()
