"""The limits of one run. Reaching one pauses the plan, and each `plan execute` resets the counts."""

from dataclasses import dataclass
from pathlib import Path

from cleveragents.core import files
from cleveragents.core.config import Config
from cleveragents.core.errors import EXIT_WAITING, Error, PlanCommand, StuckError

MAX_REPEATED_CALLS = 6
STUCK_HINT = t"Resume with {PlanCommand('execute')}; --model tries another model."


def create_limit_error(message: str, override_hint: str = "") -> Error:
    override = f"; {override_hint}" if override_hint else ""
    hint = t"{PlanCommand('execute')} resumes with the counts reset{override}."
    return Error("bound_reached", message, hint, EXIT_WAITING)


@dataclass(frozen=True)
class SharedBudget:
    """The budget of a plan and its subplans: a file whose first line has the limits. Each process appends its usage."""

    path: Path

    def write_limits(self, max_turns: int, max_cost: float, turn_count: int, cost: float) -> None:
        files.write_atomically(self.path, f"{max_turns} {max_cost}\n{turn_count} {cost}\n".encode())

    def add_usage(self, turn_count: int, cost: float) -> tuple[int, float, int, float]:
        """Append the usage. Return the turn limit, the cost limit, and the turn count and cost before this call."""
        with self.path.open("a+b", buffering=0) as file:
            file.write(f"{turn_count} {cost}\n".encode())
            end = file.tell()
            file.seek(0)
            limits, *rows, _ = (line.split() for line in file.read(end).splitlines())
        return int(limits[0]), float(limits[1]), sum(int(row[0]) for row in rows), sum(float(row[1]) for row in rows)


@dataclass
class RunLimits:
    max_turns: int
    max_cost: float
    max_rounds: int
    max_idle_rounds: int
    max_repairs: int
    initial_cost: float = 0
    turn_count: int = 0
    round_count: int = 0
    idle_round_count: int = 0
    repair_count: int = 0
    shared_budget: SharedBudget | None = None

    @staticmethod
    def from_config(config: Config, initial_cost: float, shared_budget: SharedBudget | None = None) -> RunLimits:
        names = ("max_turns", "max_cost", "max_rounds", "max_idle_rounds", "max_repairs")
        settings = {name: config[f"plan.{name}"] for name in names}
        return RunLimits(**settings, initial_cost=initial_cost, shared_budget=shared_budget)

    def reserve_turn(self, total_cost: float) -> None:
        own_usage = self.max_turns, self.max_cost, self.turn_count, total_cost - self.initial_cost
        max_turns, max_cost, turn_count, cost = self.shared_budget.add_usage(1, 0) if self.shared_budget else own_usage
        if turn_count >= max_turns:
            raise create_limit_error(
                f"Turn limit reached (`plan.max_turns` = {max_turns}).", "--max-turns changes the limit"
            )
        if cost >= max_cost:
            raise create_limit_error(
                f"Cost limit reached (`plan.max_cost` = ${max_cost:g}).", "--max-cost changes the limit"
            )
        self.turn_count += 1

    def record_cost(self, cost: float) -> None:
        if self.shared_budget:
            self.shared_budget.add_usage(0, cost)

    def check_repeats(self, repeat_count: int) -> None:
        if repeat_count >= MAX_REPEATED_CALLS:
            message = f"The agent is stuck: it repeated the same call {repeat_count} times with the same result."
            raise StuckError(message, STUCK_HINT)

    def record_round(self, has_changed: bool) -> None:
        self.round_count += 1
        self.idle_round_count = 0 if has_changed else self.idle_round_count + 1
        if self.idle_round_count >= self.max_idle_rounds:
            reason = f"{self.idle_round_count} rounds in a row changed neither the code nor the todos"
            raise StuckError(f"The agent is stuck: {reason}.", STUCK_HINT)
        if self.round_count >= self.max_rounds:
            message = f"Round limit reached (`plan.max_rounds` = {self.max_rounds})."
            raise create_limit_error(message, "plan.max_rounds changes the limit")
