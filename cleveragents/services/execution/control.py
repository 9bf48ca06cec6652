"""Starting a plan in a background process, and stopping the process that runs one."""

import subprocess
import sys
import threading
import time

from cleveragents.core.constants import SHORT_ID_LENGTH, get_short_id
from cleveragents.core.errors import Error, PlanCommand, PlanRunningError
from cleveragents.git.process import get_clean_environment
from cleveragents.plans.local import notices
from cleveragents.plans.local.inbox import PlanInbox
from cleveragents.plans.plan import Plan
from cleveragents.plans.store.plan_store import PlanStore

DETACHED_LOG_NAME = "detached.log"
PROCESS_TIMEOUT_SECONDS = 30


def spawn_command(plan: Plan, *args: str, **env: str) -> subprocess.Popen[bytes]:
    """Run the CLI with `args` in a detached process, with its output in the log of `plan`."""
    plan.local_dir.mkdir(parents=True, exist_ok=True)  # a fetched plan has none yet
    with (plan.local_dir / DETACHED_LOG_NAME).open("wb") as output:
        return subprocess.Popen(
            # Without -P, a directory in the user's repo could shadow one of our modules.
            [sys.executable, "-P", "-m", "cleveragents", *args],
            cwd=plan.repo.root,
            env=get_clean_environment() | {notices.BACKGROUND_VARIABLE: "1", **env},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def run_detached(plan: Plan, flags: list[str], processes: dict[str, subprocess.Popen[bytes]] | None = None) -> Plan:
    """Run `plan` in a background process, which is added to `processes`. Return once that process has started it."""
    initial_tips = {plan.tip, plan.repo.get_branch_tip(plan.branch)}  # they differ for a fetched plan
    log_path, child = plan.local_dir / DETACHED_LOG_NAME, spawn_command(plan, "plan", "execute", plan.name, *flags)
    threading.Thread(target=child.wait, daemon=True).start()  # reaps the child if the caller outlives it
    if processes is not None:
        processes[plan.record.id] = child
    deadline = time.monotonic() + PROCESS_TIMEOUT_SECONDS
    while (
        child.poll() is None and plan.repo.get_branch_tip(plan.branch) in initial_tips and time.monotonic() < deadline
    ):
        time.sleep(0.03)
    if child.returncode and plan.repo.get_branch_tip(plan.branch) in (*initial_tips, None):
        raise Error("detach_failed", log_path.read_text(errors="replace").strip(), t"Run {PlanCommand('execute')}.")
    return PlanStore(plan.repo).load_plan(plan.name)


def stop_plan(plan: Plan) -> Plan:
    """Request that the processes running `plan` and its subplans pause. Wait for them, and return the reloaded plan."""
    deadline = time.monotonic() + PROCESS_TIMEOUT_SECONDS
    while plan.is_running:
        if time.monotonic() > deadline:
            message = f"Plan {plan.name} has not stopped after {PROCESS_TIMEOUT_SECONDS} s."
            raise PlanRunningError(message, "It may be in the middle of an apply. Try again when that ends.")
        PlanInbox(plan).request_stop()
        time.sleep(0.05)
    plan = PlanStore(plan.repo).load_plan(plan.name)
    for subplan in list_open_subplans(plan):  # they outlive a parent that was killed
        stop_plan(subplan)
    return plan


def list_open_subplans(plan: Plan) -> list[Plan]:
    short_ids = {get_short_id(item.id) for item in plan.record.subplans if item.outcome == "open"}
    if not short_ids:
        return []
    store = PlanStore(plan.repo)
    subplans = (store.load_plan(name) for name in store.local_names if name[-SHORT_ID_LENGTH:] in short_ids)
    return [subplan for subplan in subplans if subplan.record.parent == plan.record.id and subplan.is_open]
