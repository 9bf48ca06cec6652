"""Measure the overhead of the git hooks on `git commit`: with no matching trigger, and with one that starts a plan."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMIT_COUNT = 15
PLAN_TIMEOUT_SECONDS = 60
NOTICES_GLOB = ".git/cleveragents/notices/[0-9]*"
DEFINITIONS = {
    "actions/idle.yaml": "name: idle\ndescription: Idle\ndefinition_of_done: Listed\nexecution_actor: idle\n",
    "actors/idle.yaml": "name: idle\ntype: tool\nsteps: [{tool: list_files}]\n",
    "triggers/idle.yaml": "name: idle\non: post-merge\naction: idle\n",
}


def main():
    with tempfile.TemporaryDirectory(prefix="cleveragents-bench-", ignore_cleanup_errors=True) as home:
        repo = Path(home, "repo")
        environment = {"PATH": os.environ["PATH"], "HOME": home, "GIT_CONFIG_NOSYSTEM": "1"}

        def run_command(*command):
            subprocess.run(command, cwd=repo, env=environment, check=True, capture_output=True)

        def measure_commit_ms(starts_plan):
            durations = []
            for number in range(1, COMMIT_COUNT + 1):
                start_time = time.perf_counter()
                run_command("git", "commit", "--allow-empty", "--message", "Nothing")
                durations.append(time.perf_counter() - start_time)
                # Wait for each plan to finish, so that it does not compete with the next commit for the CPU.
                while starts_plan and len(list(repo.glob(NOTICES_GLOB))) < number:
                    if time.perf_counter() > start_time + PLAN_TIMEOUT_SECONDS:
                        sys.exit(f"No triggered plan finished within {PLAN_TIMEOUT_SECONDS} seconds.")
                    time.sleep(0.05)
            return statistics.median(durations) * 1000

        for name, text in DEFINITIONS.items():
            (path := repo / ".cleveragents" / name).parent.mkdir(parents=True)
            path.write_text(text)
        Path(home, ".gitconfig").write_text("[user]\nname = Bench\nemail = bench@example.invalid\n")
        run_command("git", "init")
        baseline_ms = measure_commit_ms(starts_plan=False)
        run_command(sys.executable, "-m", "cleveragents", "hooks", "install")
        idle_ms = measure_commit_ms(starts_plan=False) - baseline_ms
        trigger_path = repo / ".cleveragents/triggers/idle.yaml"
        trigger_path.write_text(trigger_path.read_text().replace("post-merge", "post-commit"))
        triggered_ms = measure_commit_ms(starts_plan=True) - baseline_ms
        if not all("is complete" in notice.read_text() for notice in repo.glob(NOTICES_GLOB)):
            sys.exit("A triggered plan did not complete.")
    print(f"git commit: {baseline_ms:.1f} ms. Hooks add {idle_ms:.1f} with no trigger, {triggered_ms:.1f} with one.")


if __name__ == "__main__":
    main()
