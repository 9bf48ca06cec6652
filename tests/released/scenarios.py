"""The commands that create the fixture. Only `generate.py` imports this, with `support` from the released commit.

Each plan's goal is its scenario name. Its first step appends one line to `<name>.txt`, so a repeated step is visible.
"""

import shutil
import uuid
from contextlib import ExitStack
from dataclasses import replace

from support.definitions import define
from support.model_server import PROTOCOLS, ModelServer, call
from support.product import Project, done, sh, strategy, wait_for, write
from support.team import Team

DEFINITION_KINDS = (
    *("action", "actor", "automation-profile", "invariant", "project", "resource", "resource-type"),
    *("skill", "tool", "trigger", "validation"),
)
QUESTION = call("report", status="blocked", summary="Which color?")


def create_scenarios(root, example_directory):
    """Create every scenario in `root/repo`. Return the JSON output of the read-only commands."""
    with ExitStack() as stack:
        projects = {name: Project(root / "repo", stack.enter_context(ModelServer(name))) for name in PROTOCOLS}
        project = projects["chat"]
        create_repository(project, example_directory)
        create_closed_plans(project)
        create_conflicted_plan(project)
        create_killed_plan(project, root)
        create_paused_plans(project)
        for name in PROTOCOLS:
            run_plan(projects[name], f"limit_{name}", record_decision("json"), args=["--max-turns", "3"], code=3)
        create_complete_plans(project)
        create_waived_plan(project)
        create_subplans(project)
        create_session(project, root)
        create_published_plan(project, root)
        create_uncommitted_plans(project)
        # Last, because a global invariant adds a model-based check to every plan that starts after it.
        shutil.copytree(example_directory / "invariants", root / "home/.cleveragents/invariants")
        return query_outputs(project)


def script_calls(project, *calls):
    """Script `calls` with random ids, which cannot collide with the sequential ids of a test's model server."""
    project.server.script(*(replace(item, id=f"call_{uuid.uuid4().hex[:8]}") for item in calls))


def append_line(name):
    return sh(f"echo first >> {name}.txt; echo output-of-{name}")


def record_decision(chosen):
    return call("record_decision", question="Which format?", chosen=chosen, rationale="It is simple", confidence=0.9)


def run_plan(project, name, *calls, args=(), code=0):
    script_calls(project, strategy(), append_line(name), *calls)
    return project.json("run", name, "--check", f"test -s {name}.txt", *args, code=code)


def create_repository(project, example_directory):
    project.root.mkdir()
    project.git("init")
    ignored = shutil.ignore_patterns("invariants", "config.toml")
    shutil.copytree(example_directory, project.root / ".cleveragents", ignore=ignored)
    define(project, "action", "approval", description="approval", execution_actor="engineer", ask={"paths": ["ask.*"]})
    project.write({"README.md": "# App\n", "api/migrations/0001_users.sql": "create table users (id);\n"})
    project.write({"left.txt": "base\n", "right.txt": "base\n"})
    project.cli("config", "set", "plan.max_cost", "7")
    project.cli("config", "set", "--repo", "plan.max_turns", "600")  # above the default, so it requires trust
    project.git("add", "--all")
    project.git("commit", "--message", "First commit")
    project.cli("trust", "--yes")


def create_closed_plans(project):
    for name, options in {"merged": [], "squashed": ["--squash"], "reverted": []}.items():
        plan = run_plan(project, name, record_decision("json"), done())
        project.cli("plan", "apply", plan["id"], *options)
    project.cli("plan", "revert", plan["id"])
    project.cli("plan", "cancel", run_plan(project, "cancelled", done())["id"], "--reason", "Obsolete")
    project.cli("gc", run_plan(project, "collected", done())["id"], "--force")


def create_conflicted_plan(project):
    """Conflict in two files, and stage a resolution for one of them."""
    plan = run_plan(project, "conflicted", sh("echo theirs | tee left.txt right.txt"), done())
    project.commit({"left.txt": "ours\n", "right.txt": "ours\n"})
    project.cli("plan", "apply", plan["id"], code=3)
    worktree = project.json("plan", "path", plan["id"])["path"]
    project.write({"left.txt": "resolved before the upgrade\n"}, worktree)
    project.git("add", "left.txt", cwd=worktree)


def create_killed_plan(project, root):
    """Send SIGKILL during a command. The next plan that takes the pool slot moves its changes to a rescue ref."""
    script_calls(project, strategy(), append_line("killed"), sh("echo partial >> partial.txt; sleep 600"))
    with project.start("run", "killed", "--check", "test -s killed.txt") as process:
        try:
            wait_for(lambda: any(path.stat().st_size for path in root.glob("home/**/pool/*/tree/partial.txt")))
        finally:
            process.kill()


def create_paused_plans(project):
    project.cli("run", "queued", "--check", "test -s queued.txt", "--queue")
    attachment = project.root.parent / "crash.log"
    attachment.write_text("attached-text\n")
    run_plan(project, "question", QUESTION, args=["--attach", attachment], code=3)
    script_calls(project, strategy(), append_line("approval"), write("ask.txt", "approved\n"))
    project.cli("plan", "use", "approval", "--check", "test -s approval.txt", code=3)


def create_complete_plans(project):
    run_plan(project, "complete", record_decision("json"), done())
    plan = run_plan(project, "corrected", record_decision("xml"), write("undone.txt", "undone-content\n"), done())
    decision = next(item for item in project.json("plan", "tree", plan["id"]) if item["chosen"] == "xml")
    script_calls(project, record_decision("json"), done())
    project.cli("plan", "correct", decision["id"], "--mode", "revert", "--guidance", "Use JSON")


def create_waived_plan(project):
    """Waive a failing check in an apply that an untracked file then stops."""
    project.server.respond = Team(project.server, waived=[append_line("waived")])
    limits = {"CLEVERAGENTS_PLAN_MAX_REPAIRS": "0", "CLEVERAGENTS_PLAN_MAX_REVISIONS": "0"}
    plan = project.json("run", "waived", "--check", "test ! -e waived.txt", env=limits, code=None)
    project.write({"waived.txt": "untracked\n"})
    error = project.json("plan", "apply", plan["id"], "--waive", "test ! -e waived.txt", code=None)["error"]
    assert error["code"] == "checkout_in_the_way", error
    project.write({"waived.txt": None})


def create_subplans(project):
    names = ["child_a", "child_b"]
    spawn = call("spawn_subplans", subplans=[{"name": name, "goal": name} for name in names])
    children = {name: [append_line(name)] for name in names}
    Team(project.server, parent=[append_line("parent"), spawn, QUESTION], **children)
    project.cli("run", "parent", "--subplans", "--check", "test -s parent.txt", code=3)


def create_session(project, root):
    session_id = project.json("session", "create")["id"]
    script_calls(project, call("read_file", path="README.md"))
    project.server.script("The title is App.")
    project.cli("session", "tell", session_id, "What is the title?")
    project.cli("session", "export", session_id, "--output", root / "session-export.json")


def create_published_plan(project, root):
    project.git("init", "--bare", root / "remote.git")
    project.git("remote", "add", "origin", "../remote.git")
    project.git("push", "--set-upstream", "origin", "main")
    project.cli("plan", "publish", run_plan(project, "published", done())["id"], "--branch", "feature/published")


def create_uncommitted_plans(project):
    project.write({"README.md": "# App\n\nUncommitted.\n"})
    run_plan(project, "dirty", done(), args=["--dirty"])
    path = ".cleveragents/plans/adopted.yaml"
    project.write({path: "# A comment by the user.\ngoal: adopted\nchecks:\n  - test -s adopted.txt\n"})
    script_calls(project, strategy(), append_line("adopted"), QUESTION)
    project.cli("plan", "execute", path, code=3)


def query_outputs(project):
    summaries = project.json("plan", "list")
    (session,) = project.json("session", "list")
    return {
        "list_fields": list(summaries[0]),
        "plans": {summary["title"]: query_plan(project, summary["id"]) for summary in summaries},
        "why": {line: project.json("why", line) for line in ("merged.txt:1", "squashed.txt:1", "left.txt:1")},
        "session": project.json("session", "show", session["id"]),
        "definitions": {kind: query_definitions(project, kind) for kind in DEFINITION_KINDS},
    }


def query_plan(project, plan_id):
    return {
        "status": project.json("plan", "status", plan_id),
        "log": project.json("plan", "log", plan_id),
        "tree": project.json("plan", "tree", plan_id, "--superseded"),
        "diff": project.cli("plan", "diff", plan_id).out,
    }


def query_definitions(project, kind):
    """Return the non-empty fields, except the absolute path, of each definition that is not built in."""
    return {
        definition["name"]: {key: value for key, value in definition.items() if value and key != "source"}
        for definition in project.json(kind, "list")
        if definition["scope"] != "builtin"
    }
