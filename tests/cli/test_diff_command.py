import os
import subprocess

import pexpect
import pytest
from support import require_programs
from support.cli_driver import CLI_COMMAND, edit_file, run_command, write_file
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool
from support.terminal import run_in_terminal, strip_color

LINES = "".join(f"line {number}\n" for number in range(1, 21))


@pytest.fixture
def plan(project):
    project.commit_files({"src/long.txt": LINES})
    return project.run_plan(
        edit_file("src/long.txt", "line 10\n", "ten\n"), write_file("docs/new.md", "New\n"), check="true"
    )


def set_git_config(project, settings):
    for key, value in settings.items():
        project.run_git("config", key, value)


def render_diff(project, *args, **options):
    exit_code, screen = run_in_terminal(project, "plan", "diff", *args, **options)
    assert exit_code == 0, screen
    return screen


def test_diff_to_pipe_is_a_valid_patch_with_any_git_config(project):
    project.commit_files({"long.txt": LINES, "dos.txt": "a\r\nb\r\n"})
    command = "printf '\\0\\377' > blob.bin; printf 'a\\r\\n\\033[2J\\r\\n' > dos.txt; sed -i s/10/X/ long.txt"
    plan = project.run_plan(
        run_command(command), call_tool("move_file", source="README.md", destination="READ.md"), check="true"
    )
    set_git_config(
        project, {"diff.noprefix": "true", "diff.context": "0", "color.ui": "always", "diff.external": "false"}
    )
    patch = project.run_cli("plan", "diff").stdout
    subprocess.run(["git", "apply", "--index"], input=os.fsencode(patch), cwd=project.root, check=True)
    assert project.read_code_tree(project.run_git("write-tree")) == project.read_code_tree(plan["branch"])


def test_diff_with_pathspecs_filters_files(project, plan):
    def list_changed_paths(*args, **options):
        result = project.run_json("plan", "diff", *args, **options)
        assert result["diff"].count("diff --git") == len(result["changes"])
        return [change["path"] for change in result["changes"]]

    for args in (
        ["src"],
        ["--", "src/"],
        [plan["name"], "*.txt"],
        [plan["id"], "--", ":!docs"],
        [project.root / "src"],
    ):
        assert list_changed_paths(*args) == ["src/long.txt"]
    assert (
        list_changed_paths("--", "docs") == list_changed_paths("../docs", cwd=project.root / "src") == ["docs/new.md"]
    )
    assert list_changed_paths(".", cwd=project.root / "src") == ["src/long.txt"]
    assert len(list_changed_paths(cwd=project.root / "src")) == len(list_changed_paths(project.root)) == 2
    assert "changes nothing in app.py" in project.run_cli("plan", "diff", "app.py").stderr
    assert "src/long.txt | 2 +-" in project.run_cli("plan", "diff", "--stat").stdout
    for args, code in ((["nope"], "no_such_plan"), (["src", "--"], "no_such_plan"), (["--", "../x"], "bad_usage")):
        assert project.run_json("plan", "diff", *args, exit_code=2)["error"]["code"] == code


def test_diff_in_terminal_uses_git_diff_settings(project, plan):
    project.write_files({"order": "src/*\n"})
    set_git_config(
        project, {"diff.noprefix": "1", "diff.context": "1", "color.diff.new": "blue", "diff.orderFile": "order"}
    )
    screen = render_diff(project)
    text = strip_color(screen)
    assert text.startswith("diff --git src/long.txt")
    assert "\n line 9\n" in text
    assert "\n line 8\n" not in text
    assert "\x1b[34mten" in screen
    assert render_diff(project, env={"NO_COLOR": "1"}) == text
    set_git_config(project, {"color.ui": "never"})
    assert render_diff(project) == text


def test_diff_selects_the_same_pager_as_git(project, plan):
    def get_pager_prefix(*args, **env):
        screen = render_diff(project, *args, env={"PAGER": "sed s/^/PAGER:/", "NO_COLOR": "1", **env})
        return screen.partition("diff --git a/docs")[0]

    assert (get_pager_prefix(), get_pager_prefix("--no-pager")) == ("PAGER:", "")
    set_git_config(project, {"core.pager": 'sed "s/^/$LESS:/"'})
    assert get_pager_prefix() == "FRX:"
    set_git_config(project, {"pager.diff": "sed s/^/own:/"})
    assert (get_pager_prefix(), get_pager_prefix(GIT_PAGER="sed s/^/GIT:/")) == ("own:", "GIT:")
    assert get_pager_prefix(GIT_PAGER="no-such-pager 2>/dev/null") == ""
    set_git_config(project, {"pager.diff": "false"})
    assert get_pager_prefix() == ""


def test_diff_in_less_survives_interrupt_and_early_quit(project):
    require_programs("less")
    project.run_plan(run_command("seq 30000 > numbers.txt"), check="true")
    with pexpect.spawn(
        CLI_COMMAND[0], [*CLI_COMMAND[1:], "plan", "diff"], cwd=project.root, env={**os.environ, "TERM": "xterm"}
    ) as tty:
        tty.expect_exact("\r\n:")
        tty.sendintr()
        tty.expect(":")
        tty.send("q")
        tty.expect(pexpect.EOF)
    assert tty.exitstatus == 0
    assert b"Error" not in tty.before
    assert b"Interrupted" not in tty.before


def test_diff_in_terminal_escapes_control_characters(project):
    project.commit_files({"dos.txt": "a\r\nb\r\n", "endings.txt": "same\n"})
    control_character_command = (
        "printf 'ok\\033[8m hidden\\rover\\342\\200\\256\\n' > \"$(printf 'na\\342\\200\\256me')\""
    )
    project.run_plan(
        run_command(
            f"{control_character_command}; printf 'a\\r\\nc\\r\\n' > dos.txt; printf 'same\\r\\n' > endings.txt"
        ),
        check="true",
    )
    tool = project.write_script(".git/tool", 'cat "$5"')
    for settings in ({"core.quotePath": "false"}, {"diff.external": tool}):
        set_git_config(project, settings)
        screen = render_diff(project)
        assert "\x1b[8m" not in screen
        assert "\r" not in screen
        assert "\u202e" not in screen
        assert {"+ok␛[8m hidden␍over<U+202E>", "+c", "+same␍"} <= set(strip_color(screen).splitlines())


def test_diff_with_external_tool_allows_only_color_sequences(project, plan):
    tool = project.write_script(".git/tool", 'printf "\\033[35mtool:%s\\033[m\\033[2J\\n" "$1"')
    assert "\x1b[35mtool:src/long.txt\x1b[m␛[2J\n" in render_diff(project, env={"GIT_EXTERNAL_DIFF": str(tool)})


def test_diff_ignores_attributes_and_programs_from_the_plan_tree(project, home):
    project.commit_files({".gitattributes": "*.lock -diff\n", "a.lock": "old\n"})
    attributes = write_file(".gitattributes", "app.py -diff\n*.txt diff=special\n")
    script = run_command(
        f"printf '#!/bin/sh\\ntouch {home}/ran\\n' > tool; chmod +x tool; echo new | tee a.lock > a.txt"
    )
    plan = project.run_plan(attributes, script, edit_file("app.py", "0", "1"), check="true")
    worktree_path = project.open_worktree(plan).root
    program = worktree_path / "tool"
    set_git_config(project, {"diff.special.textconv": program, "diff.special.command": program, "core.pager": "./tool"})
    text = strip_color(render_diff(project, cwd=worktree_path))
    assert "+VALUE = 1" in text
    assert "Binary files a/a.lock and b/a.lock differ" in text
    assert "a.txt" in render_diff(project, cwd=worktree_path, env={"GIT_EXTERNAL_DIFF": "echo"})
    assert "+VALUE = 1" in project.run_cli("plan", "diff", cwd=worktree_path).stdout
    assert not (home / "ran").exists()
