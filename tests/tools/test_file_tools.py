import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.canaries import PRIVATE_KEY
from support.cli_driver import edit_file, run_command, write_file
from support.model_server import call_tool

from cleveragents.tools.text import DecodedText, replace_text

EDITS = {
    "crlf": (b"a\r\nb\r\nc\r\n", "a\nb", "a\nnew\nb", b"a\r\nnew\r\nb\r\nc\r\n"),
    "mixed": (b"a\nb\r\nc\nd\r\n", "a\nb\nc\nd", "a\nB\nc\nd", b"a\nB\r\nc\nd\r\n"),
    "bom": (codecs.BOM_UTF8 + b"a\nb\n", "a", "é", codecs.BOM_UTF8 + "é\nb\n".encode()),
    "cp1252": (b"caf\xe9 \x81\n\x93x\x94\n", "café", "thé", b"th\xe9 \x81\n\x93x\x94\n"),
    "utf16": ("a\r\nb\r\n".encode("utf-16"), "b\n", "c\n", "a\r\nc\r\n".encode("utf-16")),
    "stray-byte": ("é".encode() + b"\xff a", "a", "ü", "é".encode() + b"\xff " + "ü".encode()),
    "no-final-newline": (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
}


@pytest.mark.parametrize("attributes", ["", "* text=auto\n"])
def test_edit_preserves_other_bytes_and_file_mode(project, attributes):
    project.write_files({name: before for name, (before, *_) in EDITS.items()})
    (project.root / "crlf").chmod(0o755)
    project.commit_files({name: before for name, (before, *_) in EDITS.items()})
    project.commit_files({".gitattributes": attributes})
    plan = project.run_plan([edit_file(name, old, new) for name, (_, old, new, _) in EDITS.items()])
    assert {name: project.read_blob(plan, name) for name in EDITS} == {name: case[3] for name, case in EDITS.items()}
    assert project.run_git("ls-tree", plan["branch"], "crlf").startswith("100755")


def test_edit_normalizes_line_endings_per_gitattributes(project):
    project.commit_files({".gitattributes": "*.bat text eol=crlf\n", "go.bat": "a\r\nb\r\n"})
    plan = project.run_plan(edit_file("go.bat", "a\n", "a\nnew\n"), check="test $(grep -c $'\\r' go.bat) = 3")
    assert project.read_blob(plan, "go.bat") == b"a\nnew\nb\n"


def test_write_existing_file_preserves_encoding_and_line_endings(project):
    project.commit_files({"notes.txt": codecs.BOM_UTF8 + b"a\r\nb\r\n"})
    assert (
        project.read_blob(project.run_plan(write_file("notes.txt", "c\nd\n")), "notes.txt")
        == codecs.BOM_UTF8 + b"c\r\nd\r\n"
    )


@settings(max_examples=300)
@given(st.binary(), st.binary())
def test_replace_text_preserves_surrounding_bytes(before, after):
    data = b"-" + before + b"<<old>>" + after
    if text := DecodedText.from_bytes(data):
        assert text.encode_edit(replace_text(text.content, "<<old>>", "<<new>>", True)[0]) == data.replace(
            b"<<old>>", b"<<new>>"
        )


def test_failed_edit_returns_recovery_hint(project):
    project.commit_files(
        {"lib/util.py": "x = 1\n\n\ndef total(items):\n\treturn sum(items)\nx = 1\n", "blob.bin": b"\0\1"}
    )
    plan = project.run_plan(
        [
            edit_file("lib/util.py", "def total(items):\n    return sum(items)", "pass"),
            edit_file("lib/util.py", "x = 1", "x = 2"),
            edit_file("util.py", "x", "y"),
            edit_file("blob.bin", "x", "y"),
            write_file("app.py/inner.py", ""),
            call_tool("edit_file", path="lib/util.py", old_text="x = 1", new_text="x = 2", replace_all=True),
        ]
    )
    near_match_result, ambiguous_result, wrong_path_result, binary_result, not_a_directory_result, _ = (
        project.list_tool_results()[1:7]
    )
    assert "line 4" in near_match_result
    assert "white space" in near_match_result
    assert "\treturn sum(items)" in near_match_result
    assert "lines 1, 6" in ambiguous_result
    assert "Did you mean lib/util.py?" in wrong_path_result
    assert "binary" in binary_result
    assert "app.py" in not_a_directory_result
    assert "pool" not in not_a_directory_result
    assert project.read_blob(plan, "lib/util.py").count(b"x = 2") == 2


def test_path_outside_worktree_or_inside_git_directory_is_rejected(project, home, tmp_path):
    (secret_path := tmp_path / "secret.txt").write_text("canary")
    (project.root / "out").symlink_to(tmp_path)
    (project.root / "dangling").symlink_to(tmp_path / "new.txt")
    project.run_git("add", "out", "dangling")
    project.commit_files({"README.md": "links\n"})
    paths = ["../x", str(secret_path), "out/secret.txt", "dangling", "../tree-twin/x", f"{project.root}-twin/x"]
    paths += [".git", ".git/config", ".GIT/hooks/x", "sub/.Git/x", ".g\u200cit/x", "git~1/x", ".git./x"]
    calls = [tool for path in paths for tool in (call_tool("read_file", path=path), write_file(path, "changed"))]
    calls += [
        call_tool("move_file", source="app.py", destination="out/app.py"),
        call_tool("delete_file", path="out/secret.txt"),
    ]
    calls += [call_tool("list_files", path="out"), call_tool("search_files", pattern="c", path="..")]
    plan = project.run_plan(calls)

    assert all(
        "outside the repository" in text or "inside .git" in text
        for text in project.list_tool_results()[1 : 1 + len(calls)]
    )
    assert plan["changes"] == []
    assert secret_path.read_text() == "canary"
    assert not (tmp_path / "new.txt").exists()


def test_absolute_checkout_path_resolves_to_worktree(project):
    plan = project.run_plan(edit_file(f"{project.root}/app.py", "0", "1"))
    assert (project.read_blob(plan, "app.py"), project.read_file("app.py")) == (b"VALUE = 1\n", "VALUE = 0\n")


def test_move_and_delete_directory_create_one_commit_each(project):
    project.commit_files({"old/a.txt": "a\n", "old/deep/b.txt": "b\n", "junk/c.txt": "c\n"})
    plan = project.run_plan(
        call_tool("move_file", source="old", destination="new/place"),
        call_tool("delete_file", path="junk"),
        call_tool("move_file", source="app.py", destination="README.md"),
        write_file("junk", "now a file\n"),
        run_command("rm junk && mkdir junk && echo d > junk/d.txt"),
    )
    assert project.list_files(plan["branch"]) == [
        "README.md",
        "app.py",
        "junk/d.txt",
        "new/place/a.txt",
        "new/place/deep/b.txt",
    ]
    assert "exists" in project.list_tool_results()[3]
    assert len([item for item in project.run_json("plan", "log") if item["tool"]]) == 4
    assert project.run_git("fsck", "--strict", "--no-dangling") == ""


def test_plan_record_write_is_rejected(project):
    plan = project.run_plan(
        write_file(".cleveragents/plans/fake-abcdef.yaml", "x"),
        call_tool("delete_file", path=".cleveragents"),
        run_command(
            "mkdir -p .cleveragents/plans; echo x > .cleveragents/plans/fake-abcdef.yaml; echo kept > kept.txt"
        ),
    )
    assert all("record" in text for text in project.list_tool_results()[1:4])
    assert project.run_git("show", "--format=", "--name-only", f"{plan['branch']}^") == "kept.txt"


def test_read_list_and_search_return_filtered_and_limited_results(project):
    project.commit_files(
        {"big.txt": "".join(f"line {n}\n" for n in range(1, 2501)), "src/a.ts": "Needle 42\n", "src/x/b.js": "needle\n"}
    )
    project.run_plan(
        [
            call_tool("read_file", path="big.txt"),
            call_tool("read_file", path="big.txt", offset=2499, limit=1),
            write_file("src/new.ts", "needle 7\n"),
            call_tool("list_files", glob="*.{ts,js}"),
            call_tool("search_files", pattern=r"(?i)needle \d+", path="src"),
            call_tool("search_files", pattern="line", glob="*.txt"),
            call_tool("search_files", pattern="("),
            call_tool("search_files", pattern="Change the value"),
        ]
    )
    first_page, single_line_page, _, listing, matches, truncated_matches, regex_error, record_matches = (
        project.list_tool_results()[1:9]
    )
    assert first_page.endswith("line 2000\n[Lines 1-2000 of 2500. Next: offset=2001.]")
    assert single_line_page.startswith("line 2499\n[")
    assert listing.split() == ["src/a.ts", "src/new.ts", "src/x/b.js"]
    assert matches.splitlines() == ["src/a.ts:1:Needle 42", "src/new.ts:1:needle 7"]
    assert "first 200 matches" in truncated_matches
    assert "parenthesis" in regex_error
    assert record_matches == "No matches."


def test_read_file_redacts_key_spanning_two_pages(project):
    project.commit_files({"long.txt": "a\n" * 1998 + PRIVATE_KEY + "\n" + "b\n" * 100_000 + "last\n"})
    line_count = project.read_file("long.txt").count("\n")
    project.run_plan(*(call_tool("read_file", path="long.txt", offset=offset) for offset in (1, 2001, line_count)))
    first_page, second_page, last_page = project.list_tool_results()[1:4]
    assert "[REDACTED:private-key" in first_page
    assert first_page.endswith(f"of {line_count}. Next: offset=2001.]")
    assert not any(line in first_page + second_page for line in PRIVATE_KEY.split("\n"))
    assert last_page == "last"
