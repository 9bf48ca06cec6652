import threading

import pytest
from support.cli_driver import report_done, run_command, write_file
from support.definitions import build_step, get_error_text, write_definition
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool


def build_node(node_id, node_type="agent", **config):
    return {"id": node_id, "type": node_type, "config": config}


def build_log_node(node_id):
    return build_node(node_id, "tool", **build_step("run_command", command=f"echo {node_id} >> log"))


def define_graph(project, nodes, *edges, name="flow", exits=(), **action):
    edges = [dict(zip(("source", "target", "condition"), edge.split(" ", 2), strict=False)) for edge in edges]
    route = {"entry_node": nodes[0]["id"], "exit_nodes": exits, "nodes": nodes, "edges": edges}
    write_definition(project, "actor", name, type="graph", route=route)
    write_definition(project, "action", name, execution_actor=name, **action)


@pytest.mark.parametrize(
    ("edges", "expected_error"),
    [
        (["a b", "b c", "c b"], "b -> c -> b"),
        (["a b"], "unreachable from a: c"),
        (["a d"], "no node d"),
        (["a b ]["], "condition"),
    ],
)
def test_invalid_graph_is_rejected(project, edges, expected_error):
    define_graph(project, [build_node("a"), build_node("b"), build_node("c")], *edges)
    assert expected_error in get_error_text(project, "plan", "use", "flow")


def test_graph_conditions_select_edges_and_run_subgraph(project):
    write_definition(project, "tool", "size", command="echo '{\"lines\": 3}'", read_only=True)
    define_graph(project, [build_log_node("inner")], name="part")
    end_node = build_node(
        "end", "tool", **build_step("write_file", path="size", content="{{ nodes.size.lines }} lines")
    )
    nodes = [
        build_node("size", "tool", tool="size"),
        build_node("big", "conditional", condition="size.lines > args.limit"),
    ]
    nodes += [build_log_node("yes"), build_node("no", "subgraph", actor="part"), end_node]
    edges = ("size big", "big yes big", "big no !big", "yes end", "no end")
    define_graph(project, nodes, *edges, exits=["end"], arguments=[{"name": "limit", "type": "integer"}])
    for limit, expected_log in ((1, b"yes\n"), (5, b"inner\n")):
        plan = project.run_json("plan", "use", "flow", "--arg", f"limit={limit}")
        assert (project.read_blob(plan, "log"), project.read_blob(plan, "size")) == (expected_log, b"3 lines")
    define_graph(project, [build_node("again", "subgraph", actor="flow")], name="part")
    assert "local/flow -> local/part -> local/flow" in get_error_text(project, "plan", "use", "flow")


def test_graph_reaching_no_exit_node_fails(project):
    define_graph(project, [build_node("a", "conditional"), build_node("b")], "a b !a", exits=["b"])
    assert "none of its exit nodes" in get_error_text(project, "plan", "use", "flow", exit_code=1)


def test_read_only_nodes_run_concurrently(project, model):
    barrier = threading.Barrier(2, timeout=60)

    def build_response(request):
        if "Sum up" in request.text:
            return [write_file("notes", "both"), report_done("Summed up")]
        assert "write_file" not in request.tools
        barrier.wait()
        return "Too slow" if "Judge speed" in request.text else "Too plain"

    model.respond = build_response
    read_only_nodes = [build_node(name, prompt=f"Judge {name}", read_only=True) for name in ("speed", "style")]
    summary_node = build_node("sum", prompt="Sum up {{ nodes.speed.summary }}, {{ nodes.style.summary }}")
    edges = ("start speed", "start style", "speed sum", "style sum")
    define_graph(project, [build_node("start", "conditional"), *read_only_nodes, summary_node], *edges)
    plan = project.run_json("plan", "use", "flow")
    assert "Sum up Too slow, Too plain" in model.requests[-1].text
    assert (plan["summary"], project.read_blob(plan, "notes")) == ("Summed up", b"both")


def test_answer_resumes_blocked_node_and_guidance_reruns_graph(project, model):
    define_graph(project, [build_log_node("first"), build_node("ask")], "first ask")
    model.queue_turns(call_tool("report", status="blocked", summary="Which colour?"), "Green it is", "Now red")
    plan = project.run_json("plan", "use", "flow", exit_code=3)
    assert "Which colour?" in plan["error"]["message"]
    plan = project.run_json("plan", "prompt", plan["id"], "Use green")
    assert "Use green" in model.requests[-1].text
    assert project.read_blob(plan, "log") == b"first\n"
    assert project.run_json("plan", "prompt", plan["id"], "Use red")["summary"] == "Now red"


def test_graph_resumes_after_approval_and_repairs_failed_check(project, model):
    define_graph(project, [build_log_node("first"), build_node("work")], "first work", ask={"tools": ["write_file"]})
    model.queue_turns([write_file("a", "a"), report_done()], [run_command("touch b"), report_done()])
    project.run_cli("plan", "use", "flow", "--check", "test -e b", exit_code=3)
    plan = project.run_json("plan", "approve")
    assert "test -e b" in model.requests[-1].text
    assert plan["checks"][0]["passed"]
    assert project.read_blob(plan, "log") == b"first\n" * 2  # once for each attempt
