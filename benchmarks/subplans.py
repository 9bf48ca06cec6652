"""Time a plan with eight parallel subplans against the same plan with one. The model takes one second per turn."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from overhead import BASE_ENVIRONMENT, GIT_IDENTITY, ModelServer, call_tool, create_origin, format_source_path, run_git


def measure_run(repo, home, subplan_count, edit_count):
    value = f"VALUE = {time.time_ns()}"
    subplans = [{"goal": f"part{number}"} for number in range(subplan_count)]
    calls_by_goal = {"whole": [call_tool("spawn_subplans", subplans=subplans)]}
    for number, subplan in enumerate(subplans):
        paths = [format_source_path(number * edit_count + index) for index in range(edit_count)]
        calls = [call_tool("edit_file", path=path, old_text="VALUE = 0", new_text=value) for path in paths]
        calls_by_goal[subplan["goal"]] = calls
    strategy_call = call_tool("submit_strategy", summary="Edit.", steps=["Edit"])
    report_call = call_tool("report", status="done", summary="Changed them.", evidence=["The diff"])
    turns = {goal: iter([strategy_call, *calls, report_call, report_call]) for goal, calls in calls_by_goal.items()}

    def handle_request(request):
        time.sleep(1)
        return next(turns[re.search(r"<goal>\n(\w+)", request.messages[0]["text"])[1]])

    with ModelServer("responses", strict=False, chunk_size=None, reasoning=False) as server:
        server.respond, start_time = handle_request, time.monotonic()
        command = [sys.executable, "-P", "-m", "cleveragents", "run", "whole", "--subplans"]
        environment = BASE_ENVIRONMENT | {"HOME": str(home)} | server.env
        result = subprocess.run(command, cwd=repo, env=environment, capture_output=True)
        seconds = time.monotonic() - start_time
    if result.returncode or f"{subplan_count * edit_count} file".encode() not in result.stdout:
        sys.exit(f"The plan did not make its changes:\n{result.stderr.decode()}")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--edits", type=int, nargs="+", default=[1, 5], help="number of edits per subplan")
    options = parser.parse_args()
    print("| Edits by each | One subplan, s | Eight, s | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="cleveragents-bench-", ignore_cleanup_errors=True) as temp_directory:
        repo, home = Path(temp_directory, "repo"), Path(temp_directory, "home")
        config_options = (f"--config={key}={value}" for key, value in GIT_IDENTITY.items())
        origin = create_origin(Path(temp_directory, "origin.git"), options.files)
        run_git(None, "clone", "--quiet", *config_options, origin, repo)
        home.mkdir()
        measure_run(repo, home, 1, 1)
        for edit_count in options.edits:
            one_seconds, eight_seconds = (measure_run(repo, home, count, edit_count) for count in (1, 8))
            ratio = eight_seconds / one_seconds
            print(f"| {edit_count} | {one_seconds:.1f} | {eight_seconds:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
