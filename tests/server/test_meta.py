"""The Meta service and `shardplan meta`."""

import gzip
import json
from pathlib import Path

import grpc
import pytest

CASES = Path(__file__).parents[1] / "data" / "meta" / "cases.jsonl.gz"


def tensor(*shape, dtype="float32", grad=False, **more):
    return {"tensor": {"shape": shape, "dtype": dtype, "requires_grad": grad, **more}}


def on_two(layout, *shape, **more):
    return tensor(*shape, mesh=[2], layout=layout, **more)


def answers(cli, *calls, options=()):
    text = "".join(json.dumps({"op": op, "args": arguments}) + "\n" for op, arguments in calls)
    lines = cli("meta", "--calls", "-", *options, input=text).stdout.splitlines()
    return [json.loads(line) for line in lines]


def answer(cli, op, **arguments):
    return answers(cli, (op, arguments))[0]


def described(pb, *shape, dtype="float32", grad=False, name=""):
    sizes = [pb.Size(value=size) for size in shape]
    return pb.DescribedTensor(
        name=name, meta={"shape": sizes, "dtype": dtype, "requires_grad": grad}
    )


def linear_call(pb, *operands, **more):
    arguments = [{"item": {"operand": index}} for index in range(len(operands))]
    return pb.OpCall(op="aten.linear", arguments=arguments, operands=operands, **more)


def shape_of(described):
    return [size.expression or size.value for size in described.meta.shape]


def test_calls_are_answered_as_pytorch_does_line_for_line(cli):
    cases = [json.loads(line) for line in gzip.decompress(CASES.read_bytes()).splitlines()]
    lines = cli("meta", "--calls", CASES).stdout.splitlines()
    for case, line in zip(cases, map(json.loads, lines), strict=True):
        assert line == {"out": case["out"]} if "out" in case else line["error"], case


def test_without_an_overload_a_call_gets_the_one_that_its_arguments_fit(cli):
    cases = [json.loads(line) for line in gzip.decompress(CASES.read_bytes()).splitlines()]
    cases = [case for case in cases if "out" in case]
    # Only a string for `padding` tells that overload from the default one.
    cases = [c for c in cases if not c["op"].endswith(".padding") or "padding" in c["args"]]
    bare = [(case["op"].rpartition(".")[0], case["args"]) for case in cases]
    for case, found in zip(cases, answers(cli, *bare), strict=True):
        assert found == {"out": case["out"]}, case

    x = tensor(2, 3)
    by_position = [
        ("aten.transpose", [x, 0, 1], [[3, 2]]),
        ("torch.ops.aten.softmax", [x, -1], [[2, 3]]),
        ("aten.sum", [x], [[]]),
        ("aten.sum", [x, [0]], [[3]]),
        ("aten.max", [x, 1], [[2], [2]]),
        ("aten.max", [x, x], [[2, 3]]),
        ("aten.std", [x, 1], [[2]]),
        ("aten.std", [x, True], [[]]),
        ("aten.pow", [2, x], [[2, 3]]),
    ]
    found = answers(cli, *(call[:2] for call in by_position))
    assert [[out["shape"] for out in each["out"]] for each in found] == [c[2] for c in by_position]


def test_a_bad_line_gets_its_error_and_the_rest_their_answers(cli):
    relu = json.dumps({"op": "aten.relu.default", "args": {"self": tensor(2)}, "note": 1})
    lines = {
        "\ufeff" + relu: None,
        "{": "bad JSON",
        "": "bad JSON",
        "[]": "a line is like",
        relu.replace("relu", "rellu"): "did you mean 'aten.relu.default'?",
        relu.replace("relu.default", "add"): "fit no overload (.",
        relu.replace("float32", "float31"): "'float31' is no dtype",
        relu.replace("[2]", "[-2]"): "negative size",
        relu.replace("[2]", "[2.5]"): "argument 'self': a size must be",
        relu.replace("[2]", str([2**40] * 2)): "overflows 64 bits",
        relu.replace("[2]", str([1] * 13)): "the limit is 12",
        relu.replace("[2]", '["n"]'): "no symbol 'n'",
        relu.replace('"self"', '"x"'): "no argument 'x'",
        relu: None,
    }
    output = cli("meta", "--calls", "-", input="\r\n".join(lines) + "\r\n\r\n").stdout
    for part, line in zip(lines.values(), map(json.loads, output.splitlines()), strict=True):
        assert part in line["error"] if part else line["out"][0]["shape"] == [2]


def test_a_null_meta_is_none_and_gradients_come_as_asked(daemon, pb):
    operands = described(pb, 2, 4), described(pb, 3, 4, grad=True), pb.DescribedTensor()
    call = linear_call(pb, *operands, gradients=[1, 0, 2])
    meta = daemon.call("Meta/InferOp", pb.OpRequest(call=call))
    assert shape_of(meta.outputs[0]) == [2, 3]
    assert meta.outputs[0].meta.requires_grad
    assert shape_of(meta.gradients[0]) == [3, 4]
    assert [gradient.HasField("meta") for gradient in meta.gradients] == [True, False, False]
    call.no_grad = True
    assert not daemon.call("Meta/InferOp", pb.OpRequest(call=call)).outputs[0].meta.requires_grad


def test_a_refused_call_fails_alone_but_not_its_batch(daemon, pb):
    bad = linear_call(pb, described(pb, 2, 5), described(pb, 3, 4))
    good = linear_call(pb, described(pb, 2, 4), described(pb, 3, 4))
    batch = daemon.call("Meta/InferOps", pb.OpsRequest(calls=[bad, good, pb.OpCall()])).answers
    assert [bool(each.error) for each in batch] == [True, False, True]
    with pytest.raises(grpc.RpcError) as refused:
        daemon.call("Meta/InferOp", pb.OpRequest(call=bad))
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert refused.value.details() == batch[0].error


def test_distributed_operands_give_layouts_and_local_shapes(cli):
    rows, inner, uneven = answers(
        cli,
        ("aten.mm", {"self": on_two("S0R", 4, 2), "mat2": tensor(2, 1, grad=True, gradient=True)}),
        ("aten.mm", {"mat2": on_two("S0R", 6, 3), "self": on_two("RS0", 4, 6)}),
        ("aten.relu", {"self": tensor(5, 3, mesh="4", layout="S0R")}),
    )
    assert (rows["out"][0]["layout"], rows["out"][0]["local_shape"]) == ("S0R", [2, 1])
    assert rows["gradients"][0]["layout"] == "RR+P0"
    assert (inner["out"][0]["layout"], inner["out"][0]["local_shape"]) == ("RR+P0", [4, 3])
    assert uneven["out"][0]["local_shape"] == [2, 3]
    assert not any("redistributions" in each for each in (rows, inner, uneven))


def test_an_op_that_cannot_run_names_the_redistribution_that_it_needs(cli):
    needy = answer(cli, "aten.relu", self=on_two("RR+P0", 4, 6))
    (needed,) = needy["redistributions"]
    assert (needed["operand"], needed["from"]) == (0, "RR+P0")
    assert needed["to"] == needy["out"][0]["layout"]
    assert [step["kind"] for step in needed["steps"]] == ["reduce_scatter"]
    other_mesh = tensor(4, mesh=[4], layout="S0")
    mixed = answer(cli, "aten.add.Tensor", self=on_two("S0", 4), other=other_mesh)
    assert "it is on mesh 4, but another tensor is on 2" in mixed["error"]


def test_symbolic_calls_carry_their_guards(cli):
    symbols = {"s0": 64, "s1": {"hint": 10, "max": 100}}
    viewed, split, found = answers(
        cli,
        ("aten.view", {"self": tensor("s0", symbols=symbols), "size": [-1, 8]}),
        ("aten.flatten.using_ints", {"self": on_two("S0R", "s0", "s1", symbols=symbols)}),
        ("aten.nonzero", {"self": tensor(7)}),
    )
    assert (viewed["out"][0]["shape"], viewed["guards"][0]) == (["s0//8", 8], "s0 % 8 == 0")
    assert split["out"][0]["shape"] == ["s0*s1"]
    assert "s0 % 2 == 0" in split["guards"]
    assert eval(split["out"][0]["local_shape"][0], {"s0": 6, "s1": 7}) == 21
    assert found["out"][0]["shape"] == ["u0", 1]
    assert found["symbols"] == {"u0": {"min": 0, "max": 7}}


def test_an_op_of_the_users_own_is_answered_by_its_rule(cli):
    call = "my.project.default", {"x": tensor(2, 4), "w": tensor(3, 4)}
    (known,) = answers(cli, call, options=["--rule", "my.project=b k, n k -> b n"])
    assert known["out"][0]["shape"] == [2, 3]


def test_a_graph_has_the_archives_tensors_and_no_others(cli, models):
    meta = cli.json("meta", models / "t5-small.pt2")
    flags = json.loads((models / "t5-small.grad.json").read_text())
    assert {name: meta["tensors"][name]["requires_grad"] for name in flags} == flags
    assert not any("written" in name for name in meta["tensors"])
    assert (meta["fallbacks"], meta["guards"]) == ([], [])


def test_symbolic_sizes_are_strings_until_they_are_bound(cli, models):
    graph = models / "gpt2-dynamic.pt2"
    meta = cli.json("meta", graph)
    batch, tokens = meta["tensors"]["input_ids"]["shape"]
    assert meta["symbols"][batch] == {"hint": 64, "min": 2, "max": 1024}
    sizes = {batch: 6, tokens: 50}
    bound = cli.json("meta", graph, *(f"--bind={name}={size}" for name, size in sizes.items()))
    assert [f"{batch}*{tokens}", 768] in [each["shape"] for each in meta["tensors"].values()]
    for name, each in meta["tensors"].items():
        assert [eval(str(size), sizes) for size in each["shape"]] == bound["tensors"][name]["shape"]
    assert "its range is from 2 to 1024" in cli.error("meta", graph, "--bind", f"{batch}=1")


def test_a_dynamic_axis_is_free_or_is_pinned_by_a_guard(cli, models):
    free = cli.json("meta", models / "mlp.pt2", "--dynamic", "x:0")
    assert (free["tensors"][free["outputs"][0]]["shape"], free["guards"]) == (["s0", 1024], [])
    baked = cli.json("meta", models / "gpt2.pt2", "--dynamic", "input_ids:0")
    assert baked["guards"] == ["s0 == 64"]


def test_the_graph_in_the_manual_reads_from_a_pipe(cli):
    manual = (Path(__file__).parents[2] / "docs" / "graphs.md").read_text()
    graph = manual.split("```json")[1].split("```")[0]
    assert cli.json("meta", "-", input=graph)["tensors"]["y"]["shape"] == ["batch", 10]


def test_an_archive_reads_from_a_pipe(cli, models):
    piped = cli.json("meta", "-", input=(models / "mlp.pt2").read_bytes(), text=False)
    assert piped == cli.json("meta", models / "mlp.pt2")


def test_control_flow_is_a_fallback(cli, models):
    assert cli.json("meta", models / "oddities.pt2")["fallbacks"] == ["cond"]
    assert "Without a rule, as recorded: cond" in cli("meta", models / "oddities.pt2").stdout


def test_a_layer_follows_megatrons_split_with_no_traffic(cli, models):
    layouts = ["*gate_proj*=S0R", "*up_proj*=S0R", "*down_proj*=RS0"]
    options = [f"--layout={layout}" for layout in layouts]
    graph = models / "llama3-8b.pt2"
    meta = cli.json("meta", graph, "--layer=layers.3.mlp", "--mesh=8", *options, "--gradient=*")
    assert len(meta["attributes"]) == 3
    assert meta["redistributions"] == []
    assert meta["tensors"][meta["outputs"][0]]["layout"] == "RRR+P0"
    assert meta["gradients"][meta["inputs"][0]]["layout"] == "RRR+P0"
    down = meta["attributes"]["model.model.layers.3.mlp.down_proj.weight"]
    assert meta["gradients"][down]["local_shape"] == [4096, 1792]


def test_a_split_batch_flows_through_a_whole_model(cli, models):
    options = ["--mesh=8", "--layout=input_ids=S0R", "--layout=labels=S0R", "--gradient=*wte*"]
    meta = cli.json("meta", models / "gpt2.pt2", *options)
    assert [
        step["kind"] for r in meta["redistributions"] for step in r["steps"] if step["bytes"]
    ] == []
    assert [gradient["layout"] for gradient in meta["gradients"].values()] == ["RR+P0"]


def two_linears(pb):
    def linear(name, source, weight):
        arguments = [{"item": {"tensor": source}}, {"item": {"tensor": weight}}]
        node = {"op": "aten.linear.default", "arguments": arguments, "module": f"net.{name}"}
        return {**node, "results": [{"name": name}]}

    inputs = [{"name": "x", "meta": described(pb, 2, 4).meta}] + [
        {"name": name, "kind": "PARAMETER", "meta": described(pb, 4, 4, grad=True).meta}
        for name in ("v", "w")
    ]
    nodes = [linear("a", "x", "v"), linear("b", "a", "w")]
    return pb.Graph(bodies=[{"inputs": inputs, "nodes": nodes, "outputs": [{"tensor": "b"}]}])


def test_a_layer_takes_other_metas_and_its_key_has_them(daemon, pb):
    def layer(*given):
        request = pb.GraphMetaRequest(graph=two_linears(pb), layer="b", given=given)
        meta = daemon.call("Meta/InferGraph", request)
        return {each.name: shape_of(each) for each in meta.tensors}, meta.cached

    assert layer() == ({"a": [2, 4], "w": [4, 4], "b": [2, 4]}, False)
    assert layer()[1]
    wider = described(pb, 9, 4, name="w")
    assert layer(wider) == ({"a": [2, 4], "w": [9, 4], "b": [2, 9]}, False)
    with pytest.raises(grpc.RpcError, match=r"node 'b' \(net.b\)"):
        layer(described(pb, 4, 5, name="w"))


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--layer", "mlp"], 1, "'mlp' names several modules"),
        (["--layer", "model.transformer.h.99"], 1, "did you mean 'model.transformer.h.9'?"),
        (["--mesh", "2", "--layout", "label=S0R"], 1, "did you mean 'labels'?"),
        (["--mesh", "2", "--layout", "labels=S0"], 1, "'labels': "),
        (["--dynamic", "labels:2"], 1, "it has 2 dimensions"),
        (["--bind", "s0=4"], 1, "the graph has no symbols"),
        (["--bind", "s0"], 2, "--bind takes SYMBOL=N"),
        (["--layout", "labels=S0R"], 2, "--mesh and --layout go together"),
        (["--calls", "-"], 2, "either a GRAPH or --calls"),
    ],
)
def test_bad_options_are_explained(cli, models, options, status, message):
    assert message in cli.error("meta", models / "gpt2.pt2", *options, status=status)


def one_node_graph(op):
    x = {"name": "x", "meta": {"dtype": "float32", "shape": [{"value": 4}]}}
    node = {"op": op, "results": [{"name": "y"}], "arguments": [{"item": {"tensor": "x"}}]}
    return json.dumps({"bodies": [{"inputs": [x], "nodes": [node], "outputs": [{"tensor": "y"}]}]})


def test_a_graph_may_leave_out_the_default_overload(cli):
    keys = {
        cli.json("plan", "-", "--mesh", "2", input=one_node_graph(op))["key"]
        for op in ("aten.relu.default", "aten.relu", "torch.ops.aten.relu")
    }
    assert len(keys) == 1
    refusal = cli.error("meta", "-", input=one_node_graph("aten.mul"))
    assert "name one overload of aten.mul" in refusal
    assert "aten.mul.Tensor" in refusal


def test_the_cache_tells_types_and_distributions_apart_and_survives_a_restart(start_daemon, models):
    daemon = start_daemon()
    calls = [
        ("aten.mul.Tensor", {"self": tensor(4, 4, dtype="int64"), "other": 2}),
        ("aten.mul.Tensor", {"self": tensor(4, 4, dtype="int64"), "other": 2.0}),
        ("aten.relu", {"self": on_two("S0R", 4, 4)}),
        ("aten.relu", {"self": on_two("RS0", 4, 4)}),
        ("aten.relu", {"self": tensor(4, 4, mesh=[4], layout="RS0")}),
    ]

    def ask():
        return answers(daemon.cli, *calls), daemon.cli.json("meta", models / "mlp.pt2")

    def counts():
        status = daemon.cli.json("status")["meta"]
        return status["entries"], status["hits"], status["misses"]

    first = ask()
    assert [each["out"][0]["dtype"] for each in first[0][:2]] == ["int64", "float32"]
    assert counts() == (6, 0, 6)
    assert answers(daemon.cli, *calls, options=["--no-cache"]) == first[0]
    assert ask() == first
    assert counts() == (6, 6, 6)
    daemon.restart()
    _, hits, misses = counts()
    assert ask() == first
    assert counts() == (6, hits + 6, misses)


def test_the_cache_keeps_to_its_cap(start_daemon):
    daemon = start_daemon("--cache-size", "256KiB")
    calls = [("aten.mul.Tensor", {"self": tensor(2), "other": step + 0.5}) for step in range(10000)]
    assert all("out" in each for each in answers(daemon.cli, *calls))
    daemon.restart()
    assert 0 < daemon.cli.json("status")["meta"]["entries"] < 10000
    assert daemon.db.stat().st_size < 320 << 10  # with SQLite's own pages
