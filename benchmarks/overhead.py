"""Time CleverAgents against a scripted model with no latency, so that only the harness is measured.

Each case starts with a new clone and an empty HOME. Its first run is reported as "cold". The other figures are
medians of the later runs, which reuse a pooled worktree. A run that does not make its changes is an error.
"Growth" is the median duration of the last ten turns divided by that of turns 6 to 15.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from model_server import ModelServer, call_tool

GOAL = "Change the values."
JOBS = {"1-edit": ("edit", 1), "20-edit": ("edit", 20), "20-command": ("command", 20), "400-edit": ("edit", 400)}
CONCURRENT_PLAN_COUNT = 16
MODEL_DELAY_SECONDS = 1  # for each turn, with --crowd
COLUMNS = {
    "agent": "Agent",
    "files": "Files",
    "job": "Job",
    "cold_ms": "Cold run, ms",
    "first_request_ms": "To first request, ms",
    "turn_ms": "Turn, ms",
    "growth": "Turn's growth",
    "whole_ms": "Whole run, ms",
    "peak_mb": "Peak MB",
}
BASE_ENVIRONMENT = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "GIT_CONFIG_NOSYSTEM": "1"}
GIT_IDENTITY = {"user.name": "Bench", "user.email": "bench@example.invalid"}


def run_git(repo, *args):
    environment = BASE_ENVIRONMENT | {"GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.check_output(["git", *map(str, args)], cwd=repo, env=environment, text=True)


class CleverAgents:
    def __init__(self, protocol, sdk):
        self.protocol, self.name = protocol, f"CleverAgents, {sdk} SDK"

    def build_command(self, run_index):
        return [sys.executable, "-P", "-m", "cleveragents", "run", GOAL, "--max-cost", "1000"]

    def build_environment(self, server):
        return server.env

    def build_turns(self, kind, paths, value):
        """Return the turns before the timed tool calls, those calls, and the turns after them."""
        if kind == "edit":
            calls = [call_tool("edit_file", path=path, old_text="VALUE = 0", new_text=value) for path in paths]
        else:
            calls = [call_tool("run_command", command=f"echo '{value}' >> {path}") for path in paths]
        report_call = call_tool("report", status="done", summary="Changed them.", evidence=["The diff"])
        return [call_tool("submit_strategy", summary="Edit.", steps=["Edit"])], calls, [report_call, report_call]

    def count_changes(self, repo, run_index, value):
        """Count the commits that contain `value`: each change must have its own commit."""
        return len(run_git(repo, "log", "--format=%H", "--branches", "^main", "-G", value, "--", "src").split())


class ClaudeCode:
    protocol, name = "anthropic", "Claude Code --worktree"

    def __init__(self, program):
        self.program = program

    def build_command(self, run_index):
        permission_options = ["--permission-mode", "acceptEdits", "--allowedTools", "Bash"]
        return [self.program, "--print", GOAL, "--worktree", f"run{run_index}", *permission_options]

    def build_environment(self, server):
        offline = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        # Proxy all other requests to the scripted server, which rejects them.
        return server.env | offline | {"HTTPS_PROXY": server.url, "HTTP_PROXY": server.url, "NO_PROXY": "127.0.0.1"}

    def build_turns(self, kind, paths, value):
        if kind == "edit":
            calls = [call_tool("Edit", file_path=path, old_string="VALUE = 0", new_string=value) for path in paths]
        else:
            calls = [call_tool("Bash", command=f"echo '{value}' >> {path}") for path in paths]
        return [], calls, ["Done."]

    def count_changes(self, repo, run_index, value):
        return run_git(repo / f".claude/worktrees/run{run_index}", "diff").count(f"\n+{value}\n")


def format_source_path(number):
    return f"src/part{number // 400}/group{number // 20 % 20}/module{number}.py"


def create_origin(directory, file_count):
    """Create a packed, bare repo of `file_count` Python files of about 2 KB, 20 per directory. Return `directory`."""
    run_git(None, "init", "--quiet", "--bare", "--initial-branch=main", directory)
    command = ["git", "fast-import", "--quiet"]
    with subprocess.Popen(command, cwd=directory, env=BASE_ENVIRONMENT, stdin=subprocess.PIPE, text=True) as importer:
        importer.stdin.write("commit refs/heads/main\ncommitter Bench <bench@example.invalid> 0 +0000\ndata 5\nStart\n")
        for number in range(file_count):
            functions = (f"\n\ndef f{index}():\n    return '{os.urandom(16).hex()}'\n" for index in range(32))
            text = "VALUE = 0\n" + "".join(functions)
            importer.stdin.write(f"M 644 inline {format_source_path(number)}\ndata {len(text)}\n{text}\n")
    return directory


def measure_run(agent, repo, home, file_count, job, run_index, delay_seconds=0):
    kind, call_count = JOBS[job]
    value = f"VALUE = 0x{os.urandom(8).hex()}"  # unique, so that git must write new objects in every run
    paths = [format_source_path(index * file_count // call_count) for index in range(call_count)]
    setup_turns, calls, final_turns = agent.build_turns(kind, paths, value)
    turns, requests = iter([*setup_turns, *calls, *final_turns]), []

    def handle_request(request):
        time.sleep(delay_seconds)
        if b'"tools":[{' not in request.raw:
            return "A title"  # an auxiliary request, such as title generation
        if requests:
            requests[-1].raw = b""  # free it: a child process inherits this process's peak RSS
        requests.append(request)
        return next(turns)

    output_path = home / f"output{run_index}"
    with ModelServer(agent.protocol, strict=False, chunk_size=None, reasoning=False) as server:
        server.respond = handle_request
        environment = BASE_ENVIRONMENT | {"HOME": str(home)} | agent.build_environment(server)
        with output_path.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            start_time = time.monotonic()
            process = subprocess.Popen(agent.build_command(run_index), cwd=repo, env=environment, **streams)
            _, status, usage = os.wait4(process.pid, 0)
            end_time = time.monotonic()
    process.returncode = os.waitstatus_to_exitcode(status)
    has_failed = process.returncode or agent.count_changes(repo, run_index, value) != call_count
    if has_failed or run_git(repo, "diff", "--name-only"):
        sys.exit(f"{agent.name} failed the {job} job:\n{output_path.read_text()[-3000:]}")
    durations = [later.received_at - earlier.responded_at for earlier, later in itertools.pairwise(requests)]
    durations = durations[len(setup_turns) :][:call_count]
    return {
        "first_request_ms": (requests[0].received_at - start_time) * 1000,
        "turn_ms": statistics.median(durations) * 1000,
        "growth": statistics.median(durations[-10:]) / statistics.median(durations[:15][-10:]),
        "whole_ms": (end_time - start_time) * 1000,
        "peak_mb": usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),  # the maximum over its processes
    }


@contextmanager
def create_clone(origin):
    with tempfile.TemporaryDirectory(prefix="cleveragents-bench-", ignore_cleanup_errors=True) as temp_directory:
        repo, home = Path(temp_directory, "repo"), Path(temp_directory, "home")
        home.mkdir()
        config_options = (f"--config={key}={value}" for key, value in GIT_IDENTITY.items())
        run_git(None, "clone", "--quiet", *config_options, origin, repo)
        run_git(repo, "remote", "remove", "origin")
        # Git rereads every file whose mtime equals the index's ("racy git"), which is rare in a real checkout.
        time.sleep(1)
        run_git(repo, "update-index", "--refresh")
        os.sync()
        yield repo, home


def measure_job(agent, origin, file_count, job, run_count):
    with create_clone(origin) as (repo, home):
        cold, *pooled = (measure_run(agent, repo, home, file_count, job, index) for index in range(run_count + 1))
    medians = {name: round(statistics.median(result[name] for result in pooled), 1) for name in cold}
    return {"agent": agent.name, "files": file_count, "job": job, "cold_ms": round(cold["whole_ms"], 1), **medians}


def measure_concurrent_plans(agent, origin, file_count):
    """Yield the seconds for one 20-edit plan, for concurrent plans in new worktrees, and for those in pooled ones."""
    run_indexes = itertools.count()
    with create_clone(origin) as (repo, home), ThreadPoolExecutor(CONCURRENT_PLAN_COUNT) as pool:
        measure_run(agent, repo, home, file_count, "1-edit", next(run_indexes))
        arguments = (agent, repo, home, file_count, "20-edit")
        for count in (1, CONCURRENT_PLAN_COUNT, CONCURRENT_PLAN_COUNT):
            indexes = itertools.islice(run_indexes, count)
            futures = [pool.submit(measure_run, *arguments, index, MODEL_DELAY_SECONDS) for index in indexes]
            yield max(future.result()["whole_ms"] for future in futures) / 1000


def print_row(cells):
    widths = [28, 6, 10, *(len(title) for title in list(COLUMNS.values())[3:])]
    print("|", " | ".join(f"{cell:{width}}" for cell, width in zip(cells, widths, strict=True)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[200, 20_000], help="files in each repo (at least 20)")
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--runs", type=int, default=5, help="number of runs after the cold run")
    parser.add_argument("--crowd", action="store_true", help=f"also run {CONCURRENT_PLAN_COUNT} plans concurrently")
    parser.add_argument("--claude", type=os.path.abspath, metavar="PATH", help="also time this Claude Code, unconfined")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows to this file")
    options = parser.parse_args()
    if options.runs < 1 or min(options.files) < 20:
        parser.error("--runs must be 1 or more, and --files 20 or more")
    agents = [CleverAgents("responses", "openai"), CleverAgents("anthropic", "anthropic")]
    if options.claude:
        agents.append(ClaudeCode(options.claude))

    print_row(COLUMNS.values())
    print_row(["---"] * len(COLUMNS))
    rows, notes = [], []
    with tempfile.TemporaryDirectory(prefix="cleveragents-bench-", ignore_cleanup_errors=True) as temp_directory:
        for file_count in options.files:
            origin = create_origin(Path(temp_directory, f"{file_count}.git"), file_count)
            for agent in agents[:2] if options.crowd else ():
                single, new, pooled = measure_concurrent_plans(agent, origin, file_count)
                concurrent = f"{CONCURRENT_PLAN_COUNT} concurrent {new:.1f} s, and {pooled:.1f} s with pooled worktrees"
                notes.append(f"\n{agent.name}, {file_count} files: one plan {single:.1f} s; {concurrent}")
            for job, agent in itertools.product(options.jobs, agents):
                if job == "400-edit" and isinstance(agent, ClaudeCode):
                    continue  # its changes are counted in a diff, where a file's second edit replaces the first
                rows.append(measure_job(agent, origin, file_count, job, options.runs))
                print_row(rows[-1][column] for column in COLUMNS)
    print("".join(notes))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
