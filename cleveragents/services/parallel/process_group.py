"""Concurrent plans. Each has its own process, so that it can be stopped, or crash, without affecting the others."""

import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from cleveragents.core import signals, tracing
from cleveragents.core.errors import Error
from cleveragents.plans.plan import Plan
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.execution import control

POLL_INTERVAL_SECONDS = 0.02


@dataclass
class PlanProcessGroup:
    """A context manager that pauses the plans that are still running on exit."""

    env: dict[str, str] = field(default_factory=dict)
    processes: dict[str, tuple[Plan, subprocess.Popen[bytes] | None]] = field(default_factory=dict)

    def start_plan(self, plan: Plan) -> None:
        """Run `plan` in a child process. If it is already running, because its parent was killed, only monitor it."""
        env = self.env | tracing.get_propagation_variables(plan.record.parent)
        with signals.defer_signals():
            process = None if plan.is_running else control.spawn_command(plan, "plan", "execute", plan.name, **env)
            self.processes[plan.name] = plan, process

    def reap_finished(self) -> list[Plan]:
        """Remove the plans that have stopped since the last call, and return them reloaded."""
        finished_plans = []
        for plan, process in list(self.processes.values()):
            is_running = process.poll() is None if process else plan.is_running
            if not is_running:
                del self.processes[plan.name]
                finished_plans.append(plan)
        return [PlanStore(plan.repo).load_plan(plan.name) for plan in finished_plans]

    def stop_plans(self, *names: str) -> None:
        entries = [self.processes.pop(name) for name in names if name in self.processes]
        for _, process in entries:
            if process:  # it may not have locked its plan yet, and would then miss a stop request in the inbox
                process.send_signal(signals.PAUSE_SIGNAL)
        for plan, process in entries:
            with suppress(subprocess.TimeoutExpired, Error):
                if process:
                    process.wait(control.PROCESS_TIMEOUT_SECONDS)
                control.stop_plan(plan)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_plans(*self.processes)


def get_stop_reason(plan: Plan) -> str:
    if plan.state in ("queued", "processing"):
        log_path = plan.local_dir / control.DETACHED_LOG_NAME
        last_lines = log_path.read_text(errors="replace").strip().split("\n")[-2:] if log_path.exists() else []
        return f"Its process ended without warning. {' '.join(last_lines)}".strip()
    failed_checks = [f"`{check.name}` ({check.message})" for check in plan.record.checks if check.passed is False]
    return f"{plan.record.reason or f'It is {plan.state}.'} {', '.join(failed_checks)}".strip()
