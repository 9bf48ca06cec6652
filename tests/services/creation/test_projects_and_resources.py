import pytest
from support.cli_driver import read_prompt_start, run_command, write_file
from support.definitions import (
    build_step,
    define_write_action,
    get_error_text,
    get_verdicts,
    use_action,
    write_definition,
)
from support.fixtures import forked_project  # noqa: F401

PACKAGES = {"lib/pyproject.toml": "", "web/package.json": "{}", "infra/main.tf": "", "web/gen/a": "", "docs/a": ""}


@pytest.fixture
def monorepo(project):
    project.commit_files(PACKAGES)
    return project


def test_resource_tree_discovers_packages_submodules_and_custom_types(monorepo):
    monorepo.run_git("update-index", "--add", "--cacheinfo", f"160000,{monorepo.run_git('rev-parse', 'HEAD')},theme")
    write_definition(monorepo, "resource-type", "terraform", markers=["*.tf"])
    monorepo.run_cli("resource", "add", "generated", "web/gen")
    resources = {
        node["path"]: (node["type"], node["discovered"], node["parent"])
        for node in monorepo.run_json("resource", "tree")
    }
    assert resources == {
        "infra": ("local/terraform", True, None),
        "lib": ("builtin/python-package", True, None),
        "theme": ("builtin/submodule", True, None),
        "web": ("builtin/node-package", True, None),
        "web/gen": ("folder", False, "discovered/web"),
    }


@pytest.mark.parametrize("edge", ["contains", "references", "derived_from"])
def test_resource_validation_runs_when_dependency_changes(monorepo, edge):
    define_write_action(monorepo)
    write_definition(monorepo, "validation", "here", command="test -e package.json")
    write_definition(monorepo, "resource", "site", path="web", validations=["here"], **{edge: ["lib"]})
    assert get_verdicts(monorepo.run_json("plan", "use", "write", "--arg", "path=lib/x")) == {"local/here in web": True}


def test_directory_validation_is_scoped_to_its_path_and_project(monorepo):
    define_write_action(monorepo)
    write_definition(monorepo, "validation", "never", command="false")
    monorepo.run_cli("project", "create", "strict")
    for subcommand, project_args in (("attach", []), ("attach", ["--project", "strict"]), ("detach", [])):
        monorepo.run_cli("validation", subcommand, "never", "--resource", "web", *project_args)
    assert monorepo.run_json("plan", "use", "write", "--arg", "path=web/x")["checks"] == []
    assert monorepo.run_json("plan", "use", "write", "strict", "--arg", "path=docs/x")["processing_state"] == "complete"
    plan = monorepo.run_json("plan", "use", "write", "strict", "--arg", "path=web/x", exit_code=3)
    assert get_verdicts(plan) == {"local/never in web": False}


def test_project_plan_uses_project_paths_tools_and_config(monorepo, model):
    write_definition(monorepo, "tool", "query", command="true")
    write_definition(monorepo, "resource", "site", path="web", tools=["query"])
    write_definition(monorepo, "resource", "generated", path="web/gen")
    write_definition(monorepo, "project", "front", resources=["site", "lib"], config={"index": {"enabled": False}})
    monorepo.run_cli("project", "link-resource", "front", "generated", "--read-only")
    monorepo.run_cli("project", "unlink-resource", "front", "lib")
    turns = [
        [
            write_file("web/a", "a"),
            write_file("lib/a", "a"),
            write_file("web/gen/b", "b"),
            run_command("touch web/b docs/b"),
        ]
    ]
    plan = use_action(monorepo, "task", "front", "--arg", "goal=Go", turns=turns)
    assert [change["path"] for change in plan["changes"]] == ["web/a", "web/b"]
    assert "query" in model.requests[0].tools
    assert read_prompt_start("opening") not in model.requests[0].text

    write_definition(monorepo, "actor", "nosy", tools=["query"])
    model.queue_turns("No")
    monorepo.run_cli("actor", "run", "nosy", "Look")
    assert "query" not in model.requests[-1].tools
    write_definition(monorepo, "actor", "nosy", type="tool", steps=[build_step("query")])
    assert "bound to a resource" in get_error_text(monorepo, "actor", "run", "nosy", "Look")
    assert "project local/front" in get_error_text(monorepo, "resource", "remove", "site", exit_code=1)


def test_project_with_two_repos_creates_linked_plans(project, tmp_path):
    other_project = project.copy_to(tmp_path / "other")
    define_write_action(project)
    project.run_cli("resource", "add", "here", ".")
    project.run_cli("resource", "add", "there", other_project.root)
    project.run_cli("project", "create", "both", "--resource", "here", "--resource", "there")
    first_plan = project.run_json("plan", "use", "write", "both")
    [linked_plan] = first_plan["linked_plans"]
    assert (first_plan["linked"], linked_plan["linked"]) == ([linked_plan["id"]], [first_plan["id"]])
    other_project.apply_plan(linked_plan)
    assert other_project.read_file("new.txt") == "new\n"
    assert project.read_blob(first_plan, "new.txt") == b"new\n"
