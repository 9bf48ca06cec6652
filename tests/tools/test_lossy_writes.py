"""File tools reject a write that would mix encodings or store truncated output."""

import pytest
from support.canaries import PRIVATE_KEY
from support.cli_driver import edit_file, run_command, write_file
from support.model_server import call_tool

from cleveragents.tools.text import truncate_middle

LEGACY_TEXTS = {
    "shift_jis": "設定ファイルを読み込みます。テスト",
    "cp932": "テスト",  # no valid UTF-8 sequence, and every trail byte is ASCII
    "gbk": "读取配置文件，然后启动服务",  # noqa: RUF001
    "gb18030": "中文",
    "euc_kr": "설정 파일을 읽습니다",
    "euc_jp": "日本語の設定",
    "big5": "讀取設定檔",
    "iso2022_jp": "日本語",
    "cp1251": "Привет, мир",
}
LEGACY_FILES = {name: f"# {text}\nvalue = 1\n".encode(name) for name, text in LEGACY_TEXTS.items()}


@pytest.mark.parametrize("insertion", ["日本語", "café"])
def test_write_non_ascii_text_to_legacy_encoding_is_rejected(project, insertion):
    project.commit_files(LEGACY_FILES)
    calls = [edit_file(name, "value = 1", f"value = '{insertion}'") for name in LEGACY_FILES]
    calls += [write_file(name, f"value = '{insertion}'\n") for name in LEGACY_FILES]
    plan = project.run_plan(calls)
    assert plan["changes"] == []
    for result in project.list_tool_results()[1 : 1 + len(calls)]:
        assert "encoding is unknown" in result


def test_edit_ascii_text_in_legacy_encoding_keeps_other_bytes(project):
    files = LEGACY_FILES | {"adjacent": "中文value = 1\n".encode("gbk")}
    project.commit_files(files)
    plan = project.run_plan([edit_file(name, "value = 1", "count = 2") for name in files])
    expected = {name: data.replace(b"value = 1", b"count = 2") for name, data in files.items()}
    assert {name: project.read_blob(plan, name) for name in files} == expected


def test_edit_matching_a_trail_byte_is_rejected(project):
    project.commit_files({"paths.txt": "表示\ndocs\\index\n".encode("shift_jis")})  # 表 is 0x95 0x5C
    plan = project.run_plan(call_tool("edit_file", path="paths.txt", old_text="\\", new_text="/", replace_all=True))
    assert plan["changes"] == []
    assert "multi-byte character" in project.list_tool_results()[1]


def test_edit_western_text_in_cp1252_is_encoded_as_cp1252(project):
    project.commit_files({"names.txt": "Müller\n".encode("cp1252"), "sizes.txt": "größe = 1\n".encode("cp1252")})
    plan = project.run_plan(
        [edit_file("names.txt", "Müller", "Möller"), edit_file("sizes.txt", "größe = 1", "größe = 2")]
    )
    assert project.read_blob(plan, "names.txt") == "Möller\n".encode("cp1252")
    assert project.read_blob(plan, "sizes.txt") == "größe = 2\n".encode("cp1252")


def read_tool_output(project, *calls):
    project.run_plan(list(calls))
    return project.list_tool_results()[1 : 1 + len(calls)]


def test_write_output_with_undecodable_bytes_is_rejected(project):
    project.commit_files({"notes.txt": "# é".encode() + b"\xff\nvalue = 1\n"})
    [output] = read_tool_output(project, call_tool("read_file", path="notes.txt"))
    plan = project.run_plan(write_file("notes.txt", output.replace("1", "2")))
    assert plan["changes"] == []
    assert "Line 1" in project.list_tool_results()[1]


def test_write_truncated_output_is_rejected(project):
    files = {f"many/{number}.txt": "" for number in range(401)}
    project.commit_files(files | {"long.txt": "line\n" * 2500, "wide.txt": "x" * 3000 + "\n"})
    outputs = read_tool_output(
        project,
        call_tool("read_file", path="long.txt"),
        call_tool("read_file", path="wide.txt"),
        run_command("cat long.txt"),
        call_tool("search_files", pattern="line", path="long.txt"),
        call_tool("list_files", path="many"),
    )
    outputs += [truncate_middle("text " * 100, 50), "[... cut ...]\nthe end"]
    calls = [tool for text in outputs for tool in (write_file("long.txt", text), write_file("new.txt", text))]
    calls += [edit_file("app.py", "0", text) for text in outputs]
    plan = project.run_plan(calls)
    assert plan["changes"] == []
    for result in project.list_tool_results()[1 : 1 + len(calls)]:
        assert "truncation notice" in result


def test_write_file_that_already_has_a_notice_succeeds(project):
    content = f"expected = '''{truncate_middle('text ' * 100, 50)}'''\nvalue = 1\n"
    project.commit_files({"edited.py": content, "rewritten.py": content})
    expected = content.replace("value = 1", "value = 2")
    plan = project.run_plan([edit_file("edited.py", content, expected), write_file("rewritten.py", expected)])
    assert project.read_blob(plan, "edited.py").decode() == expected
    assert project.read_blob(plan, "rewritten.py").decode() == expected


def test_truncate_text_that_fits_after_redaction_is_not_duplicated():
    result = truncate_middle(f"start\n{PRIVATE_KEY}\nend", len(PRIVATE_KEY))
    assert result.count("[REDACTED:") == 1
    assert result.split()[::2] == ["start", "end"]
    assert "characters" not in result


@pytest.mark.parametrize("max_chars", [0, 1])
def test_truncate_with_tiny_limit_omits_all_text(max_chars):
    assert truncate_middle("0123456789", max_chars).strip() == "[... 10 characters omitted ...]"
