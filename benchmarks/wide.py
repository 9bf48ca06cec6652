"""Time the commands and tools on large inputs: many files, a 50 MB file, 1,000 definitions, or an existing repo.

Each input is a new clone with an empty HOME. A failed command or an unexpected tool call failure is an error.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from overhead import BASE_ENVIRONMENT, ModelServer, call_tool, create_clone, create_origin, run_git

DEFINITION_COUNT = 1000
NOTES_PATH = "wide/notes.txt"
TOOL_CALLS = {
    "read_file": call_tool("read_file", path=NOTES_PATH),
    "edit_file": call_tool("edit_file", path=NOTES_PATH, old_text="VALUE = 0\n", new_text="VALUE = 1\n"),
    "write_file": call_tool("write_file", path="wide/new.txt", content="new\n"),
    "move_file": call_tool("move_file", source="wide/new.txt", destination="wide/moved.txt"),
    "list_files": call_tool("list_files"),
    "list_files, a glob": call_tool("list_files", glob="*.txt"),
    "search_files": call_tool("search_files", pattern="VALUE = 1$"),
    "run_command, the first": call_tool("run_command", command="true"),
    "run_command, the second": call_tool("run_command", command="true # again"),
    "run_command, a change": call_tool("run_command", command="echo more >> wide/moved.txt"),
    "delete_file": call_tool("delete_file", path="wide/moved.txt"),
}
FAILING_CALLS = {
    "read_file, no such file": call_tool("read_file", path="wide/notez.txt"),
    "edit_file, no such text": call_tool("edit_file", path=NOTES_PATH, old_text="VALUE = 22\n", new_text="VALUE = 3\n"),
}


def generate_definitions():
    kinds = {
        "actions": "description: A job\ndefinition_of_done: Done\n",
        "actors": "type: tool\nsteps: [{tool: list_files}]\n",
        "tools": "description: A tool\ncommand: 'true'\n",
        "validations": "command: 'true'\n",
    }
    pairs = zip(range(DEFINITION_COUNT), itertools.cycle(kinds))
    return {f".cleveragents/{kind}/n{number}.yaml": f"name: n{number}\n{kinds[kind]}" for number, kind in pairs}


def measure_input(origin, extra_files):
    """Yield (label, milliseconds) for each operation in a clone of `origin` with `extra_files` committed."""
    server = ModelServer("chat", strict=False, chunk_size=None, reasoning=False)
    with create_clone(origin) as (repo, home), server:

        def time_command(*command):
            program = [] if command[0] == "git" else [sys.executable, "-P", "-m", "cleveragents"]
            environment, start_time = BASE_ENVIRONMENT | server.env | {"HOME": str(home)}, time.monotonic()
            result = subprocess.run([*program, *command], cwd=repo, env=environment, capture_output=True, text=True)
            if result.returncode:
                sys.exit(f"`{' '.join(command)}` failed:\n{result.stdout}{result.stderr}")
            return (time.monotonic() - start_time) * 1000

        def time_plan(*calls, options=()):
            report_call = call_tool("report", status="done", summary="Done.", evidence=["The diff"])
            server.requests.clear()
            server.queue_turns(call_tool("submit_strategy", summary="Edit.", steps=["Edit"]), *calls)
            server.respond = lambda request: report_call
            return time_command("run", "Go", *options)

        for path, text in ({NOTES_PATH: "VALUE = 0\n"} | extra_files).items():
            (repo / path).parent.mkdir(parents=True, exist_ok=True)
            (repo / path).write_text(text)
        run_git(repo, "add", "--force", "--all")
        run_git(repo, "commit", "--quiet", "--message", "Add the input")
        for name in ("run, the first", "run"):
            yield name, time_plan(TOOL_CALLS["write_file"])
            time_command("plan", "cancel")
        yield "run, every tool", time_plan(*TOOL_CALLS.values(), *FAILING_CALLS.values())
        request_pairs = itertools.pairwise(server.requests[1:])
        for name, (earlier, later) in zip(TOOL_CALLS | FAILING_CALLS, request_pairs, strict=False):
            yield f"- {name}", (later.received_at - earlier.responded_at) * 1000
        journals = repo.glob(".git/cleveragents/plans/*/journal.jsonl")
        if sum(path.read_text().count('"failed":true') for path in journals) != len(FAILING_CALLS):
            sys.exit(f"A tool call failed:\n{server.requests[-1].text[-5000:]}")
        for command in ("plan status", "plan diff", "plan apply"):
            yield command, time_command(*command.split())
        yield "run --check", time_plan(TOOL_CALLS["write_file"], options=("--check", "true"))
        for command in (
            "action list",
            "action list --format json",
            "actor list",
            "tool list",
            "doctor",
            "git commit --allow-empty -mx",
        ):
            yield command, time_command(*command.split())
        yield "hooks install", time_command("hooks", "install")
        yield "git commit, with the hooks", time_command("git", "commit", "--allow-empty", "-mx")
        yield "plan apply, the target moved", time_command("plan", "apply")
        yield "gc", time_command("gc")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", help="small, files, large-file, definitions, or the path of a repo")
    parser.add_argument("--files", type=int, default=100_000, help="number of files in the `files` input")
    options = parser.parse_args()
    columns = {}
    with tempfile.TemporaryDirectory(prefix="cleveragents-bench-") as temp_directory:
        small_origin = create_origin(Path(temp_directory, "small.git"), 200)
        lines = (f"Line {number:07} of a long file, in plain words.\n" for number in range(1_160_000))
        inputs = {
            "small": lambda: (small_origin, {}),
            "files": lambda: (create_origin(Path(temp_directory, "files.git"), options.files), {}),
            "large-file": lambda: (small_origin, {NOTES_PATH: "VALUE = 0\n" + "".join(lines)}),
            "definitions": lambda: (small_origin, generate_definitions()),
        }
        for name in options.inputs or inputs:
            origin, extra_files = inputs[name]() if name in inputs else (Path(name).resolve(), {})
            columns[Path(name).name] = dict(measure_input(origin, extra_files))
    print(f"| {'ms':30} |", *(f"{name:>12} |" for name in columns))
    print("|---" * (len(columns) + 1) + "|")
    for row in next(iter(columns.values())):
        print(f"| {row:30} |", *(f"{column[row]:12,.0f} |" for column in columns.values()))


if __name__ == "__main__":
    main()
