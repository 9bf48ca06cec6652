"""Time the interactive commands (--version, --help and Tab completion) against `python -c "import click"`."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = str(Path(sys.executable).with_name("cleveragents"))
BASELINE = 'python -c "import click"'


def build_tab_environment(line):
    """Return the environment variables with which bash requests completions at the end of `line`."""
    return {"_CLEVERAGENTS_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}


# Label: (command, environment variables, expected output, maximum ratio to the baseline).
CASES = {
    BASELINE: ([sys.executable, "-c", "import click"], {}, "", 1),
    "--version": ([PROGRAM, "--version"], {}, "cleveragents", 1.5),
    "--help": ([PROGRAM, "--help"], {}, "plan apply", 1.5),
    "plan --help": ([PROGRAM, "plan", "--help"], {}, "apply", 1.5),
    "Tab: a command": ([PROGRAM], build_tab_environment("cleveragents "), "plan", 1.5),
    "Tab: an option": ([PROGRAM], build_tab_environment("cleveragents run --"), "--check", 1.5),
    "Tab: a plan": ([PROGRAM], build_tab_environment("cleveragents plan diff "), "task-0-", 4),
    "Tab: a past plan": ([PROGRAM], build_tab_environment("cleveragents plan revert task-10"), "task-10-", 4),
    "Tab: an action": ([PROGRAM], build_tab_environment("cleveragents plan use "), "add-tests", 4),
}


def create_repo(repo, environment, plan_count):
    """Create a repo with `plan_count` plans. Ten have a branch; the others are committed records."""

    def run_git(*args):
        subprocess.run(["git", *args], cwd=repo, env=environment, check=True, capture_output=True)

    (directory := repo / ".cleveragents/plans").mkdir(parents=True)
    for number in range(10, plan_count):
        (directory / f"task-{number}-{number:06}.yaml").write_text(f"format: 1\nid: '{number:026}'\n")
    run_git("init")
    run_git("add", "--all")
    identity = ("-c", "user.name=Bench", "-c", "user.email=bench@example.invalid")
    run_git(*identity, "commit", "--allow-empty", "-m", "Plans")
    for number in range(10):
        run_git("branch", f"cleveragents/task-{number}-{number:06}")


def measure_cpu_ms(command, repo, environment, expected):
    """Return the CPU time of `command` and its children, which varies less with system load than wall-clock time."""
    with subprocess.Popen(command, cwd=repo, env=environment, stdout=subprocess.PIPE, text=True) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or expected not in stdout:
        sys.exit(f"{command} did not print {expected!r}.")
    return (usage.ru_utime + usage.ru_stime) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=21)
    parser.add_argument("--plans", type=int, default=100)
    options = parser.parse_args()
    durations = {name: [] for name in CASES}
    with tempfile.TemporaryDirectory(prefix="cleveragents-bench-") as home:
        # pip compiles bytecode at installation. Here the first round compiles it, and is excluded from the medians.
        environment = {"PATH": os.environ["PATH"], "HOME": home, "PYTHONPYCACHEPREFIX": f"{home}/bytecode"}
        create_repo(repo := Path(home, "repo"), environment, options.plans)
        for _ in range(options.runs + 1):
            for name, (command, variables, expected, _) in CASES.items():
                durations[name].append(measure_cpu_ms(command, repo, environment | variables, expected))
    medians = {name: statistics.median(samples[1:]) for name, samples in durations.items()}
    print("| Case | CPU ms | Ratio | Target |\n|---|---|---|---|")
    for name, median in medians.items():
        print(f"| {name} | {median:.1f} | {median / medians[BASELINE]:.2f} | {CASES[name][3]} |")


if __name__ == "__main__":
    main()
