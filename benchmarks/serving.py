"""Time the review page in Chromium, the HTTP API and the MCP server, in a repo with many plans and two large diffs.

The plans are synthetic and all open, the slower kind to list. Each row shows the first run and the median of the
later runs. Every response is checked, and a page is timed until it has been painted.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from playwright.sync_api import sync_playwright

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.api_server import ApiServer
from support.cli_driver import CLI_COMMAND, Project
from support.plan_history import HistoryBuilder, format_plan_id, format_plan_name

LONG_PLAN, WIDE_PLAN, SMALL_PLAN = 1, 2, 3  # plan numbers: one long file, many files, and a typical diff
WAIT_FOR_PAINT_SCRIPT = """([selector, minCount]) => new Promise((resolve) => {
  const isRendered = () => document.querySelectorAll(selector).length >= minCount;
  const pollPage = () => (isRendered() ? setTimeout(resolve) : requestAnimationFrame(pollPage));
  requestAnimationFrame(pollPage);
})"""


def generate_source(line_count):
    functions = (f"def f{i}(value):\n    return value * {i} + len('text')  # why\n" for i in range(line_count // 2))
    return "".join(functions).encode()


def create_repo(directory, options):
    (root := directory / "repo").mkdir()
    (directory / ".gitconfig").write_text("[user]\nname = Bench\nemail = bench@example.invalid\n")
    project = Project(root, SimpleNamespace(env={}))
    project.run_git("init", "--quiet", "--initial-branch=main")
    project.commit_files({"app.py": "VALUE = 0\n"})
    history = HistoryBuilder(project)
    history.add_plan_branches({}, files={"long.py": generate_source(options.lines)})
    many_files = {f"src/{i // 50}/m{i}.py": b"N = %d\n" % i + generate_source(10) for i in range(options.files)}
    history.add_plan_branches({}, files=many_files)
    history.add_plan_branches(*[{}] * (options.plans - 2), files={"app.py": generate_source(40)})
    return project, history


def measure_case(label, operation, run_count, setup=lambda: None):
    """Time `operation`, which must return a true value, and print its row. `setup` runs untimed before each call."""
    durations_ms = []
    for _ in range(run_count + 1):
        setup()
        start_time = time.perf_counter()
        assert operation(), f"{label}: unexpected response"
        durations_ms.append((time.perf_counter() - start_time) * 1000)
    print(f"| {label} | {durations_ms[0]:,.0f} | {statistics.median(durations_ms[1:]):,.0f} |", flush=True)


def time_page(server, history, options):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"{server.url}/static/icon.svg")
        page.evaluate("token => localStorage.setItem('token', token)", server.token)

        def wait_for_paint(selector, min_count=1):
            page.evaluate(WAIT_FOR_PAINT_SCRIPT, [selector, min_count])
            return True

        def load_inbox():
            page.goto(server.url)
            return wait_for_paint("a.row") and page.title().startswith(f"({options.plans})")

        def close_plan():
            page.evaluate("location.hash = '#/'")
            wait_for_paint(".welcome")
            page.wait_for_timeout(1500)  # let the previous view's pending requests finish

        def open_plan(number, selector, min_count):
            page.evaluate(f"location.hash = '#/plans/{format_plan_id(number)}'")
            return wait_for_paint(selector, min_count)

        def add_plan():
            history.add_plan_branches({})
            return wait_for_paint(f"a.row[href$='{format_plan_id(history.count)}']")

        label = f"Page: load the inbox of {options.plans:,} plans"
        measure_case(label, load_inbox, options.runs, lambda: page.goto("about:blank"))
        for label, operation in {
            "open a plan": lambda: open_plan(SMALL_PLAN, ".line", 40),
            f"open a {options.lines:,}-line diff": lambda: open_plan(LONG_PLAN, ".line", options.lines),
            "the same, until all is highlighted": lambda: open_plan(LONG_PLAN, ".code .comment", options.lines // 2),
            f"open a {options.files:,}-file diff": lambda: open_plan(WIDE_PLAN, ".line", 50),
            "show a new plan": add_plan,
        }.items():
            measure_case(f"Page: {label}", operation, options.runs, close_plan)


def time_http(server, options):
    small, long, wide = (f"/plans/{format_plan_name(number)}" for number in (SMALL_PLAN, LONG_PLAN, WIDE_PLAN))
    for label, operation in {
        f"list {options.plans:,} plans": lambda: len(server.get("/plans")) >= options.plans,
        "status": lambda: server.get(small)["changes"],
        f"diff of {options.lines:,} lines": lambda: server.get(f"{long}/diff").count("\n") > options.lines,
        f"diff of {options.files:,} files": lambda: server.get(f"{wide}/diff").count("diff --git") == options.files,
    }.items():
        measure_case(f"HTTP: {label}", operation, options.runs)


def time_mcp(project, options):
    command = StdioServerParameters(
        command=CLI_COMMAND[0], args=[*CLI_COMMAND[1:], "mcp"], env=dict(os.environ), cwd=project.root
    )
    with start_blocking_portal() as portal:

        def list_tools():
            with portal.wrap_async_context_manager(Client(command)) as client:
                return portal.call(client.list_tools).tools

        measure_case("MCP: start, list the tools and stop", list_tools, options.runs)
        with portal.wrap_async_context_manager(Client(command)) as client:

            def call_tool(tool, **arguments):
                return portal.call(client.call_tool, tool, arguments).content[0].text

            small, long = format_plan_name(SMALL_PLAN), format_plan_name(LONG_PLAN)
            diff_label = f"`plan_diff`, a page of {options.lines:,} lines"
            for label, operation in {
                "`list_plans`": lambda: "review" in call_tool("list_plans"),
                "`plan_status`": lambda: "app.py" in call_tool("plan_status", plan=small),
                diff_label: lambda: "+def f0" in call_tool("plan_diff", plan=long),
            }.items():
                measure_case(f"MCP: {label}", operation, options.runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plans", type=int, default=1000, help="number of plans (at least 3)")
    parser.add_argument("--lines", type=int, default=5000, help="lines in the long diff (even, less than 10,000)")
    parser.add_argument("--files", type=int, default=5000, help="files in the wide diff (at least 5)")
    parser.add_argument("--runs", type=int, default=5, help="number of runs after the first (at least 1)")
    options = parser.parse_args()
    if options.plans < 3 or options.files < 5 or options.runs < 1 or options.lines not in range(2, 10_000, 2):
        parser.error("--plans, --files, --runs or --lines is out of range; see --help")
    if not shutil.which("chromium"):
        parser.error("chromium is not on the PATH")

    with tempfile.TemporaryDirectory(prefix="cleveragents-bench-", ignore_cleanup_errors=True) as temp_directory:
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": temp_directory,
            "LANG": "C.UTF-8",
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        os.environ.clear()
        os.environ.update(environment)
        project, history = create_repo(Path(temp_directory), options)
        print("| What | First, ms | Then, ms |\n|---|---|---|")
        with project.start_cli("serve", "--format", "json", stderr=None) as process:
            try:
                server_info = json.loads(b"".join(process.stdout.readline() for _ in range(5)))
                server = ApiServer(process, **server_info)
                time_page(server, history, options)
                time_http(server, options)
            finally:
                process.terminate()
        time_mcp(project, options)


if __name__ == "__main__":
    main()
