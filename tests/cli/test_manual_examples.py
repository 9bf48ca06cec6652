import os
import re
import subprocess
import sys
from pathlib import Path

from support.cli_driver import edit_file, report_done, submit_strategy
from support.fixtures import forked_project  # noqa: F401

DOCS = Path(__file__).parents[2] / "docs"


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def test_tutorial_commands_print_the_documented_output(model, tmp_path):
    fix = edit_file("lists.py", "text.split", 'text.rstrip(",").split')
    model.queue_turns(
        submit_strategy(),
        fix,
        report_done(),
        edit_file("lists.py", ":\n", ':\n    """Read a list."""\n'),
        report_done(),
    )
    env = os.environ | model.env | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    # `bash -e` ignores a failure before `&&`, so put each command on its own line.
    script = "".join(read_code_blocks("tutorial.md", "sh")).replace(" && ", "\n")
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert not model.rejections, result.stderr
    for line in "".join(read_code_blocks("tutorial.md", "text")).splitlines():
        assert " ".join(line.split()) in " ".join(result.stdout.split())
    assert "rstrip" not in (tmp_path / "numbers/lists.py").read_text()


def test_contributing_sample_test_passes(project):
    exec(*read_code_blocks("contributing.md", "python"), namespace := {})
    namespace["test_apply_merges_the_edit"](project)


def test_recipe_definitions_are_valid(project):
    samples = {text.partition("\n")[0].removeprefix("# "): text for text in read_code_blocks("recipes.md", "yaml")}
    project.write_files(samples)
    project.run_cli("trust", "--yes")
    details = [item["detail"] for item in project.run_json("doctor")["findings"] if item["name"] == "definitions"]
    assert details == [f"{len(samples)} read"]
