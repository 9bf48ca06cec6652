import json
import sys
from pathlib import Path

from support import skip_unavailable
from support.sample_projects import run_program

from cleveragents.sandbox.runner import choose_backend

BENCHMARK = Path(__file__).parents[3] / "benchmarks/overhead.py"


def test_overhead_benchmark_writes_row_for_each_sdk(tmp_path):
    if not choose_backend():
        skip_unavailable("needs a sandbox")
    minimal_options = ["--files", "20", "--runs", "1", "--jobs", "1-edit", "20-command"]
    table = run_program(tmp_path, sys.executable, BENCHMARK, *minimal_options, "--json", "rows.json")
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [row["job"] for row in rows] == ["1-edit"] * 2 + ["20-command"] * 2
    assert "openai" in rows[0]["agent"]
    assert "anthropic" in rows[1]["agent"]
    assert all(str(row["whole_ms"]) in table for row in rows)


def test_wide_benchmark_times_commands_and_tools(tmp_path):
    if not choose_backend():
        skip_unavailable("needs a sandbox")
    table = run_program(tmp_path, sys.executable, BENCHMARK.with_name("wide.py"), "small")
    assert all(f"| {row} " in table for row in ("run", "- search_files", "plan apply", "doctor", "gc"))
