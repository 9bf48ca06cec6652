"""Time the commands that read history: with one merged plan, with many merged plans, and with many open plans."""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.plan_history import (
    encode_commit,
    format_plan_id,
    format_plan_name,
    format_plan_path,
    render_record,
    run_fast_import,
)

from cleveragents.cli.output import FORMATS
from cleveragents.core.yaml_files import parse_yaml
from cleveragents.plans.local.journal import Journal

DECISION = {"question": "Where does the check go?", "chosen": "In the parser", "rationale": "All callers pass there."}
RECORD_FIELDS = {
    "goal": "Make the parser accept trailing commas.\nKeep the error messages as they are.\n",
    "summary": "The parser now takes a comma before a closing bracket, and two tests cover it.",
    "evidence": ["pytest -q passes", "Read the new branch in the parser"],
    "checks": [{"command": "pytest -q", "passed": True}, {"command": "ruff check", "passed": True}],
    "strategy": {"summary": "Change the list rule.", "steps": ["Read the parser", "Change the rule", "Add tests"]},
    "decisions": [DECISION | {"id": number} for number in (1, 2, 3)],
    "models": ["openai/small"],
    "turns": 12,
    "failures": {"pytest -q": 1},
    "definitions": {"action local/tidy": "c0ffee" * 8},
}
CALL_SCRIPT = """
import gc, resource, sys
from pathlib import Path
from cleveragents.git.repo import Repo
from cleveragents.plans.plan import Plan
from cleveragents.plans.record import PlanRecord
from cleveragents.plans.store.plan_store import PlanStore
gc.set_threshold(50_000)  # the same threshold as the CLI
record = PlanRecord.model_validate_json(sys.argv[1])
plan = Plan(Repo(Path.cwd()), "new-000000", record, None)
def get_cpu_seconds():
    return sum(sum(resource.getrusage(scope)[:2]) for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
start_seconds = get_cpu_seconds()
from cleveragents.plans.history.estimate import estimate_plan
from cleveragents.plans.history.ranking import select_best_actor
{}
print((get_cpu_seconds() - start_seconds) * 1000)
"""


class BenchmarkRepo:
    """A generated repo. The `add_` methods add nothing to a repo that `--keep` retained from an earlier run."""

    def __init__(self, root, run_count):
        self.root, self.run_count = root, run_count
        if not root.exists():
            root.mkdir()
            self.run_git("init", "--initial-branch=main")
            run_fast_import(root, [encode_commit("refs/heads/main", "First", {"app.py": b"VALUE = 0\n"})])
        self.base = self.run_git("rev-list", "--max-parents=0", "main")
        self.is_new = self.run_git("rev-list", "--count", "--all") == "1"

    def run_git(self, *args):
        return subprocess.run(["git", *args], cwd=self.root, check=True, capture_output=True, text=True).stdout.strip()

    def add_merged_plans(self, count):
        """Add `count` squash commits. Every plan's base is the root commit, which is the slowest case."""
        run_fast_import(self.root, (self._encode_squash(number) for number in range(1, count + 1) if self.is_new))
        self.run_git("reset", "--hard", "--quiet")

    def _encode_squash(self, number):
        message = f"Task {number}\n\nPlan: {format_plan_id(number)}\nPlan-File: {format_plan_path(number)}\n"
        files = {format_plan_path(number): render_record(number, self.base, **RECORD_FIELDS)}
        files[f"src/{number // 100}/{number}.py"] = b"VALUE = %d\n" % number
        return encode_commit("refs/heads/main", message, files, self.base if number == 1 else None)

    def add_open_plans(self, numbers, file_count=1, **fields):
        base = self.run_git("rev-parse", "main")
        commits = (
            encode_commit(
                f"refs/heads/cleveragents/{format_plan_name(number)}",
                "Finish\n\nState: execute/complete\n",
                {format_plan_path(number): render_record(number, base, **RECORD_FIELDS | fields)}
                | {f"new/{number}/{index // 100}/{index}.py": b"VALUE = %d\n" % index for index in range(file_count)},
                base,
            )
            for number in numbers
            if self.is_new
        )
        run_fast_import(self.root, commits)
        self.run_git("reset", "--hard", "--quiet")

    def add_journal(self, number, megabytes):
        directory = self.root / ".git/cleveragents/plans" / format_plan_id(number)
        directory.mkdir(parents=True, exist_ok=True)
        journal, usage = Journal(directory), {"input_tokens": 1000, "output_tokens": 10, "cost_usd": 0.01}
        for _ in range(megabytes * 50 if self.is_new else 0):
            journal.append_event({"type": "reply", "message": {"role": "assistant", "text": "Next."}, "usage": usage})
            journal.append_event({"type": "note", "text": "A line that a tool printed.\n" * 690})
        journal.close()

    def run_python(self, *args):
        """Run Python with `args`. Return its CPU time in milliseconds, and its stdout."""
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        result = subprocess.run([sys.executable, *args], cwd=self.root, capture_output=True)
        if result.returncode:
            sys.exit(f"{' '.join(args)} failed: {result.stderr.decode()}")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000, result.stdout

    def measure_cold_and_warm(self, measure_ms):
        """Return the result of `measure_ms` with an empty cache, and the median of `run_count` further calls."""
        shutil.rmtree(self.root / ".git/cleveragents/cache", ignore_errors=True)
        return measure_ms(), statistics.median(measure_ms() for _ in range(self.run_count))

    def measure_command(self, command):
        return self.measure_cold_and_warm(lambda: self.run_python("-m", "cleveragents", *command.split())[0])

    def measure_call(self, code):
        record = json.dumps(parse_yaml(render_record(0, self.base).decode(), ""))
        return self.measure_cold_and_warm(lambda: float(self.run_python("-c", CALL_SCRIPT.format(code), record)[1]))

    def check_plan_count(self, expected):
        actual = len(json.loads(self.run_python("-m", "cleveragents", "plan", "list", "--format", "json")[1]))
        if actual != expected:
            sys.exit(f"`plan list` returned {actual} plans; expected {expected}.")


def print_comparison(title, small_repo, large_repo, commands, calls=()):
    print(f"\n| {title} | Small, ms | Large, ms | Ratio | Large with no index, ms |\n|---|---|---|---|---|")
    for measure, cases in ((BenchmarkRepo.measure_command, commands), (BenchmarkRepo.measure_call, calls)):
        for case in cases:
            (_, small_ms), (cold_ms, large_ms) = measure(small_repo, case), measure(large_repo, case)
            ratio = large_ms / small_ms
            print(f"| `{case}` | {small_ms:,.0f} | {large_ms:,.0f} | {ratio:.2f} | {cold_ms:,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=f"{__doc__} Times are CPU times, including git subprocesses.")
    parser.add_argument("--past", type=int, default=10_000, help="number of merged plans")
    parser.add_argument("--open", type=int, default=1_000, help="number of open plans")
    parser.add_argument("--runs", type=int, default=5, help="number of runs after the cold run")
    parser.add_argument("--keep", type=Path, help="directory in which to retain the repos for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="cleveragents-bench-") as home:
        search_path, directory = os.environ["PATH"], (options.keep or Path(home)).absolute()
        directory.mkdir(exist_ok=True)
        os.environ.clear()
        os.environ.update(PATH=search_path, HOME=home, GIT_CONFIG_NOSYSTEM="1", OPENAI_API_KEY="a-key-to-be-redacted")
        names = ("one-past", "past", "one-open", "open", "diff", "one-running", "journal")
        one_merged, many_merged, one_open, many_open, large_diff, no_journal, large_journal = (
            BenchmarkRepo(directory / name, options.runs) for name in names
        )
        for repo, count in ((one_merged, 1), (many_merged, options.past)):
            repo.add_merged_plans(count)
            repo.add_open_plans([options.past + 1])
        status_command, estimate_call = f"plan status {format_plan_id(1)}", "estimate_plan(plan)"
        commands = [f"plan list --format {output_format}" for output_format in FORMATS]
        commands += ["plan status", status_command, "why src/0/1.py:1", "stats"]
        calls = [f"PlanStore(plan.repo).find_plan('{format_plan_id(1)}')", estimate_call]
        calls.append("select_best_actor(plan.repo, 'tidy', ['a', 'openai/small'])")
        calls.append("PlanStore(plan.repo).is_action_used('local/once')")
        print_comparison(f"1 and {options.past:,} past plans", one_merged, many_merged, commands, calls)
        many_merged.check_plan_count(options.past + 1)

        one_open.add_open_plans([1])
        many_open.add_open_plans(range(1, options.open + 1))
        commands = ["plan list", status_command]
        print_comparison(f"1 and {options.open:,} open plans", one_open, many_open, commands, [estimate_call])
        many_open.check_plan_count(options.open)
        large_diff.add_open_plans([1], file_count=5000)
        print_comparison("1 and 5,000 changed files", one_open, large_diff, [status_command])
        for repo, megabytes in ((no_journal, 0), (large_journal, 100)):
            repo.add_open_plans([1], processing_state="processing")
            repo.add_journal(1, megabytes)
        print_comparison("No journal and 100 MB", no_journal, large_journal, [status_command])


if __name__ == "__main__":
    main()
