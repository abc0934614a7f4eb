"""shardplan trace, chunk and partition, and their RPCs."""

import json

import grpc
import pytest

ATTENTION = ["matmul", "div", "softmax", "matmul_1"]


def relu_chain(pb, prefix, length=3):
    shape = [pb.Size(value=64), pb.Size(value=64)]
    body = pb.Body(inputs=[pb.Input(name=f"{prefix}0", meta={"shape": shape, "dtype": "float32"})])
    for i in range(1, length + 1):
        body.nodes.add(
            op="aten.relu.default" if i < length else "aten.sum.default",
            arguments=[{"item": {"tensor": f"{prefix}{i - 1}"}}],
            results=[{"name": f"{prefix}{i}"}],
        )
    body.outputs.add(tensor=f"{prefix}{length}")
    return pb.Graph(bodies=[body])


def test_trace_gives_one_id_for_an_index_and_the_origins_of_a_dimension(cli, models):
    tensors = cli.json("trace", models / "mlp.pt2", "--origins")["tensors"]
    (rows, width), (hidden, _) = tensors["x"]["indices"], tensors["p_fc1_weight"]["indices"]
    assert tensors["p_fc1_weight"]["indices"] == [hidden, width]
    assert tensors["gelu"]["indices"] == [rows, hidden]
    out = tensors["linear_1"]["indices"][1]
    assert tensors["p_fc2_weight"]["indices"] == [out, hidden]
    assert len({rows, width, hidden, out}) == 4

    tensors = cli.json("trace", models / "t5-small.pt2", "--origins")["tensors"]
    ends, sizes = {}, {}
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1]["producer"] is not None):
        for d, dim in enumerate(tensor["dims"]):
            before = [ends[source["tensor"], source["dim"]] for source in dim["sources"]]
            ends[name, d] = set().union(*before) if tensor["producer"] else {(name, d)}
            found = [(origin["tensor"], origin["dim"]) for origin in tensor["origins"][d]]
            assert sorted(found) == sorted(ends[name, d])
            assert sizes.setdefault(tensor["indices"][d], dim["size"]) == dim["size"], name


def test_trace_gives_sources_and_regions_within_a_range(cli, models):
    graph = models / "attention-eager.pt2"
    trace = cli.json("trace", graph, "--from", "matmul", "--to", "matmul_1")
    assert "x" not in trace["tensors"]
    assert trace["tensors"]["softmax"]["dims"][3] == {
        "size": 4096,
        "sources": [{"tensor": "div", "dim": 3}],
        "computed_by": ["softmax", "matmul_1"],
    }
    assert [r["extent"] for r in trace["regions"] if r["nodes"] == ATTENTION] == [16, 4096]
    assert "softmax, matmul_1" in cli("trace", graph).stdout
    assert "did you mean 'matmul'" in cli.error("trace", graph, "--from", "matmull")
    assert "comes after" in cli.error("trace", graph, "--from", "softmax", "--to", "matmul")


def test_chunk_keeps_to_the_budget_or_says_what_blocks_it(cli, models):
    graph = models / "attention-eager.pt2"
    chunks = cli.json("chunk", graph, "--memory", "256MiB")
    assert chunks["peak_bytes"] <= 256 << 20 < 2 << 30 <= chunks["peak_bytes_before"]
    assert [region["nodes"] for region in chunks["regions"]] == [ATTENTION]
    assert "matmul .. matmul_1" in cli("chunk", graph, "--memory", "256MiB").stdout
    assert cli.json("chunk", graph, "--memory", "4GiB")["regions"] == []
    assert "smallest reachable peak is" in cli.error("chunk", graph, "--memory", "1MiB")
    assert "--memory" in cli.error("chunk", graph, status=2)


def test_a_region_can_be_given(cli, models):
    given = ["chunk", models / "attention-eager.pt2", "--from", "matmul", "--to", "matmul_1"]
    (region,) = cli.json(*given, "--along", "softmax:-2", "--chunk-size", 128)["regions"]
    assert (region["nodes"], region["chunk_size"], region["extent"]) == (ATTENTION, 128, 4096)
    assert region["outputs"] == [{"tensor": "matmul_1", "dim": 2, "outer": 1, "inner": 1}]
    assert "cannot make 'softmax'" in cli.error(*given, "--along", "softmax:3", "--chunk-size", 8)
    assert "no tensor 'y'" in cli.error(*given, "--along", "y:0", "--chunk-size", 8)
    assert "TENSOR:DIM" in cli.error(*given, "--along", "softmax", "--chunk-size", 8)


def test_an_inference_plan_chunks_only_if_it_may(cli, models):
    asked = ["plan", models / "gpt2.pt2", "--mesh", 4, "--inference", "--memory", "2GiB"]
    plan = cli.json(*asked)
    assert plan["peak_bytes"] <= 2 << 30
    assert plan["lower_bound_seconds"] <= plan["step_seconds"] < 1.1 * plan["lower_bound_seconds"]
    assert "cross_entropy_loss" in plan["chunks"][-1]["nodes"]
    assert "no plan fits 2 GiB" in cli.error(*asked, "--no-chunks")


def test_models_have_no_more_partitions_than_fx_found(cli, models):
    for line in (models / "partition.jsonl").read_text().splitlines():
        case = json.loads(line)
        graph, ops = models / f"{case['model']}.pt2", ",".join(case["unsupported"])
        found = cli.json("partition", graph, "--unsupported", ops, "--allow-single-node")
        assert sum(map(len, found["partitions"])) == case["supported_nodes"]
        assert len(found["partitions"]) <= (case["partitions"] or case["supported_nodes"])


def test_partition_lists_the_fused_graph(cli, models):
    asked = ["partition", models / "mlp.pt2", "--allow-single-node"]
    found = cli.json(*asked, "--supported", "aten.linear")
    assert found["partitions"] == [["linear"], ["linear_1"]]
    assert found["fused"][:2] == [
        {"partition": 0, "inputs": ["x", "p_fc1_weight", "p_fc1_bias"], "outputs": ["linear"]},
        {"node": "gelu"},
    ]
    assert cli.json(*asked, "--nodes", "g*,linear_1")["partitions"] == [["gelu", "linear_1"]]
    assert cli.json(*asked, "--supported", "")["partitions"] == []
    assert "did you mean 'aten.gelu'" in cli(*asked, "--unsupported", "aten.gellu").stderr
    assert "no node is named 'relu'" in cli.error(*asked, "--nodes", "relu")
    assert "--supported" in cli.error(*asked, status=2)


def test_cached_answers_survive_a_restart_and_use_the_callers_names(start_daemon, pb):
    daemon = start_daemon()

    def ask(prefix, memory=8192):
        graph = relu_chain(pb, prefix)
        return (
            daemon.call("Analysis/Trace", pb.TraceRequest(graph=graph)),
            daemon.call("Analysis/Chunk", pb.ChunkRequest(graph=graph, memory_bytes=memory)),
            daemon.call("Analysis/Partition", pb.PartitionRequest(graph=graph)),
        )

    first = ask("a")
    assert not any(answer.cached for answer in first)
    daemon.restart()
    trace, chunks, partitions = ask("b")
    assert trace.cached and chunks.cached and partitions.cached
    assert (trace.tensors, chunks.chunking) == (first[0].tensors, first[1].chunking)
    assert trace.names.nodes == chunks.program.names.nodes == ["b1", "b2", "b3"]
    assert partitions.partitions[0].nodes == ["b1", "b2", "b3"]
    assert not ask("b", memory=4096)[1].cached


@pytest.mark.parametrize("method", ["Trace", "Chunk", "Partition"])
def test_bad_graphs_are_refused_and_an_empty_one_is_answered(daemon, pb, method):
    def ask(graph):
        extra = {"memory_bytes": 1} if method == "Chunk" else {}
        request = getattr(pb, f"{method}Request")(graph=graph, **extra)
        return daemon.call(f"Analysis/{method}", request)

    dangling = relu_chain(pb, "x")
    dangling.bodies[0].nodes[1].arguments[0].item.tensor = "nowhere"
    for graph, words in ((None, "graph"), (dangling, "'nowhere'")):
        with pytest.raises(grpc.RpcError) as refusal:
            ask(graph)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert words in refusal.value.details()
    assert ask(relu_chain(pb, "x", length=0)).analysis_seconds > 0
