"""Helpers that write definition files and run the commands that use them."""

import json
import textwrap

from support.cli_driver import report_done, submit_strategy


def write_definition(project, kind, name, text="", root=None, **fields):
    """Write a definition from YAML `text` and `fields` below `root` (default: the repo). Return its relative path."""
    fields = ({"definition_of_done": "It is done"} if kind == "action" and not text else {}) | fields
    lines = [f"name: {name}", *(f"{key}: {json.dumps(value)}" for key, value in fields.items())]
    path = f".cleveragents/{kind}s/{name.replace('/', '.')}.yaml"
    project.write_files({path: "\n".join([*lines, textwrap.dedent(text).strip("\n")]) + "\n"}, root)
    return path


def build_step(tool, **args):
    return {"tool": tool, "args": args}


def define_write_action(project, name="write"):
    """Define an action that writes the file named by `--arg path=...` without calling a model."""
    write_definition(
        project, "actor", name, type="tool", steps=[build_step("write_file", path="{{ path }}", content="new\n")]
    )
    write_definition(project, "action", name, execution_actor=name, arguments=[{"name": "path", "default": "new.txt"}])


def use_action(project, *args, turns=(), report_count=2, **options):
    """Run `plan use` with a script of a strategy, `turns` and `report_count` completion reports."""
    project.server.queue_turns(submit_strategy(), *turns, *[report_done()] * report_count)
    return project.run_json("plan", "use", *args, **options)


def run_tool(project, name, arguments={}, *args, **options):
    return project.run_json("tool", "run", name, "--input", json.dumps(arguments), *args, **options)


def get_error_text(project, *args, exit_code=2, **options):
    """Run a command that must fail with `exit_code`, and return its error message and hint."""
    error = project.run_json(*args, exit_code=exit_code, **options)["error"]
    return f"{error['message']} {error['hint']}"


def get_verdicts(plan):
    return {check["name"]: check["passed"] for check in plan["checks"]}


def list_names(listing):
    return [item["name"] for item in listing]
