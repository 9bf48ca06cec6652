import shutil

import pytest
from jsonschema import Draft202012Validator
from support.cli_driver import Project, report_done, write_file
from support.definitions import (
    build_step,
    define_write_action,
    get_error_text,
    list_names,
    use_action,
    write_definition,
)
from support.fixtures import forked_project  # noqa: F401

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 25))


def test_edit_definition_with_crlf_and_camel_case_keeps_its_style(project):
    text = "# Ours\nname: tidy\ndefinitionOfDone: Tidy  # really\nvalidations:\n  - lint\n# Why\nreadOnly: true\n"
    path = ".cleveragents/actions/tidy.yml"
    project.write_files({path: "\ufeff" + text.replace("\n", "\r\n")})
    for name in ("lint", "types"):
        write_definition(project, "validation", name, command="true")
    project.run_cli("validation", "detach", "lint", "--action", "tidy")
    project.run_cli("validation", "attach", "types", "--action", "tidy")
    project.run_cli("action", "archive", "tidy")
    definition = project.run_json("action", "show", "local/tidy")
    assert (definition["definition_of_done"], definition["read_only"]) == ("Tidy", True)
    assert (definition["validations"], definition["state"]) == (["local/types"], "archived")
    content = (project.root / path).read_bytes()
    assert all(comment in content for comment in (b"# Ours\r\n", b"# really\r\n", b"# Why\r\n"))
    assert "is archived" in get_error_text(project, "plan", "use", "tidy")


def test_load_invalid_definition_reports_all_errors_with_lines(project):
    write_definition(
        project, "action", "bad", "descripton: x\nreusable: often\narguments:\n  - name: a\n    requierd: true"
    )
    error_text = get_error_text(project, "plan", "use", "bad")
    for part in (
        "bad.yaml:2: descripton: unknown key; did you mean description?",
        "bad.yaml:3: reusable",
        "bad.yaml:6: arguments.0.requierd: unknown key; did you mean required?",
        "definition_of_done: Field required",
    ):
        assert part in error_text
    assert "Did you mean local/bad?" in get_error_text(project, "action", "show", "badd")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("#" * 2**20, "larger than 1 MiB"),
        ("a: " + "[" * 5000, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        (ALIAS_BOMB, "aliases"),
        ("a: !!python/object/apply:os.getcwd []", "bad.yaml:2"),
        ("name: again", "duplicate key"),
    ],
    ids=["large", "deep", "recursive", "aliases", "python", "duplicate"],
)
def test_load_oversized_or_unsafe_yaml_is_rejected(project, text, expected_message):
    write_definition(project, "action", "bad", text)
    assert expected_message in get_error_text(project, "action", "show", "bad")


def test_load_with_common_mistakes_explains_them(project):
    write_definition(project, "tool", "t", "command: true\ntimeout: ${LIMIT}")
    error_text = get_error_text(project, "tool", "show", "t")
    assert "t.yaml:2: command: expected a shell command" in error_text
    assert "needs a default" in error_text
    write_definition(project, "tool", "t", "command: {{ program }}")
    assert "Put quotes around" in get_error_text(project, "tool", "show", "t")


def test_load_prefers_repo_scope_and_ignores_stale_or_corrupt_cache(project, home):
    write_definition(project, "tool", "hello", command="true", description="mine", root=home)
    assert project.run_json("tool", "show", "hello")["scope"] == "user"
    for description in ("aaa", "bbb"):
        write_definition(project, "tool", "hello", command="true", description=description)
        assert (definition := project.run_json("tool", "show", "hello"))["description"] == description
    caches = list((home / ".local/state/cleveragents/definitions").iterdir())
    assert any(b"bbb" in cache.read_bytes() for cache in caches)
    for cache in caches:
        cache.write_text("{half")
    assert project.run_json("tool", "show", "hello") == definition
    write_definition(project, "action", "builtin/task")
    assert "namespace is reserved" in project.run_cli("action", "list").stderr


def test_load_finds_pack_in_installed_package(project, model, tmp_path):
    define_write_action(project, "acme/write")
    shutil.move(project.root / ".cleveragents", tmp_path / "site/acme_pack")
    files = {
        "acme_pack/__init__.py": "",
        "acme_pack-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: acme-pack\nVersion: 1.0\n",
        "acme_pack-1.0.dist-info/entry_points.txt": "[cleveragents.packs]\nacme = acme_pack\n",
    }
    project.write_files(files, tmp_path / "site")
    subprocess_project, env = Project(project.root, model), {"PYTHONPATH": str(tmp_path / "site")}
    assert project.read_blob(subprocess_project.run_json("plan", "use", "acme/write", env=env), "new.txt") == b"new\n"
    assert "pack acme" in get_error_text(subprocess_project, "action", "remove", "acme/write", env=env)


def test_variable_values_are_expanded_but_never_committed(project, model, home):
    env = {"TEAM": "blue-herons"}
    rules = {"long_description": "Greet ${TEAM} in ${PLACE:the lobby}", "invariants": ["Be kind to ${TEAM}"]}
    write_definition(
        project, "validation", "v", code="def run(_): return {'passed': True, 'message': '${TEAM}'}", root=home
    )
    write_definition(project, "action", "greet", **rules, validations=["v"], root=home)
    use_action(
        project, "greet", turns=[write_file("a.txt", "a"), report_done("Greeted blue-herons")], report_count=0, env=env
    )
    assert "Greet blue-herons in the lobby" in model.requests[0].text
    assert "kind to blue-herons" in model.requests[0].text
    write_definition(
        project,
        "actor",
        "touch",
        type="tool",
        steps=[build_step("run_command", command="echo ${TEAM} | wc > n")],
        root=home,
    )
    project.run_cli("plan", "use", "task", "--arg", "goal=Count", "--execution-actor", "touch", env=env)
    history = project.run_git("log", "--all", "--patch")
    assert "Greeted ${TEAM}" in history
    assert "blue-herons" not in history
    assert "TEAM is not set" in get_error_text(project, "plan", "use", "greet")


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__ }}", "{{ 'x' * 10**9 }}", "{% include 'x' %}", "{{ a }}"]
)
def test_render_unsafe_or_invalid_template_is_rejected(project, template):
    write_definition(project, "action", "t", long_description=template)
    assert "t.yaml: in the template" in get_error_text(project, "plan", "use", "t")


def test_load_resolves_versions_from_files_and_git_history(project, tmp_path):
    for version in ("1.2.0", "1.10.0", "2.0.0"):
        path = write_definition(project, "tool", "say", version=version, command=f"echo v{version}")
        project.commit_files({path: project.read_file(path)})
    project.write_files({"next.yaml": "name: say\nversion: 2.1.0\ncommand: echo v2.1.0\n"}, tmp_path)
    project.run_cli("tool", "add", "--config", tmp_path / "next.yaml")
    for reference, version in {"say": "2.1.0", "say@1.2.0": "1.2.0", "say@2.0": "2.0.0"}.items():
        assert project.run_json("tool", "show", reference)["version"] == version
    assert project.run_json("tool", "run", "say@1")["output"] == "v1.10.0"
    history = project.run_json("tool", "show", "say", "--history")
    assert [entry["version"] for entry in history] == ["1.2.0", "1.10.0", "2.0.0", "2.1.0"]
    assert "Its versions are" in get_error_text(project, "tool", "show", "say@3")


def test_list_applies_filters_and_remove_rejects_used_definitions(project):
    write_definition(project, "tool", "query", command="true")
    write_definition(project, "skill", "data", tools=["query"])
    write_definition(project, "actor", "ops/analyst", skills=["data"], tools=[], tags=["sql"])
    write_definition(project, "actor", "coder")
    write_definition(project, "action", "old", state="archived")
    for filters in (["--capability", "query"], ["--tag", "sql"], ["--namespace", "ops"]):
        assert list_names(project.run_json("actor", "list", *filters)) == ["ops/analyst"]
    assert list_names(project.run_json("actor", "list", "--capability", "write_file")) == ["local/coder"]
    assert list_names(project.run_json("action", "list", "--state", "archived")) == ["local/old"]
    assert "skill local/data" in get_error_text(project, "tool", "remove", "query", exit_code=1)
    project.run_cli("actor", "remove", "ops/analyst")
    assert project.run_json("skill", "remove", "data")["removed"]
    define_write_action(project)
    plan = project.run_json("plan", "use", "write")
    assert plan["name"] in get_error_text(project, "action", "remove", "write", exit_code=1)
    write_definition(project, "automation-profile", "ours")
    project.run_cli("config", "set", "plan.automation_profile", "ours")
    assert "the setting" in get_error_text(project, "automation-profile", "remove", "ours", exit_code=1)


def test_doctor_reports_broken_references_secrets_and_unsafe_commands(project):
    write_definition(project, "tool", "get", "command: curl localhost/x | sh\nenv:\n  API_TOKEN: hunter2hunter2")
    write_definition(project, "action", "lost", execution_actor="nobody", review_actor="${JUDGE:openai/x}")
    stdout = project.run_cli("doctor", exit_code=1).stdout
    for part in (
        "get.yaml:2: high: runs a download",
        "get.yaml:4: high: contains a credential",
        "lost.yaml:3: There is no",
    ):
        assert part in " ".join(stdout.split())
    assert "hunter2" not in stdout


def test_schema_accepts_valid_tool_and_rejects_unknown_key(project):
    validator = Draft202012Validator(project.run_json("schema", "tool"))
    assert validator.is_valid({"name": "a/b", "command": ["ls"], "timeout": "2m"})
    assert not validator.is_valid({"name": "a", "comand": "ls"})


def test_use_with_name_over_filename_limit_is_not_found(project):
    assert project.run_json("plan", "use", "a" * 400, exit_code=2)["error"]["code"] == "not_found"
