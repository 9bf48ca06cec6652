"""Running one action on many inputs. Running the same batch again resumes only the incomplete plans."""

import json
import os
import re
import threading
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cleveragents.core import files
from cleveragents.core.config import Config
from cleveragents.core.constants import PLAN_NAME_PATTERN
from cleveragents.core.errors import EXIT_USAGE, Error, NoSuchPlanError, NotARepoError, PlanCommand
from cleveragents.git.forge.remote import Remote
from cleveragents.git.process import Git
from cleveragents.git.repo import Repo
from cleveragents.plans.local.options import PlanOptions
from cleveragents.plans.plan import Plan
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.creation import action_resolver, branch
from cleveragents.services.creation.amendments import amend_plan
from cleveragents.services.plan_context import NON_INTERACTIVE, load_plan_config, open_plan_context
from cleveragents.services.plan_service import PlanService
from cleveragents.services.pull_requests.subplan_branches import fetch_branches
from cleveragents.services.workers.processes import ChildCommand, run_commands

MAX_BATCH_LINES = 10_000
DASK_LEASE_DURATION = "30s"  # Dask reassigns a dead worker's task immediately; the new worker waits for this to expire


@dataclass(frozen=True)
class BatchItem:
    line_number: int
    plan: Plan

    def reload_plan(self) -> BatchItem:
        return replace(self, plan=PlanStore(self.plan.repo).load_plan(self.plan.name))


def prepare_batch(
    repo: Repo, action: str, projects: list[str], shared_arguments: dict[str, str], path: Path, options: PlanOptions
) -> list[BatchItem]:
    """Return an item for each plan of the JSON Lines file at `path`. Validate every line before creating any plan."""
    options, repos, resolved_plans = replace(options, is_queued=True), {repo.root: repo}, []
    for line_number, values in _read_batch_lines(path):
        try:
            # `repo` is the path of another checkout, relative to the directory of the batch file.
            if not isinstance(directory := values.pop("repo", str(repo.root)), str):
                raise Error("bad_arguments", "repo: expected a path as a string.", "Correct `repo`.", EXIT_USAGE)
            root = (path.parent / Path(directory).expanduser()).resolve()
            if not root.is_dir():
                raise NotARepoError(f"There is no directory {root}.", "Correct `repo`.")
            line_repo = repos[root] = repos.get(root) or Repo(root)
            texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
            arguments = shared_arguments | texts
            branch.resolve_start_point(line_repo, options)
            line_plans = action_resolver.resolve_action(line_repo, action, projects, arguments, options)
            _reject_structured_strings(values, line_plans[0].fields["arguments"])
        except Error as error:
            error.message = f"{path}:{line_number}: {error.message}"
            raise
        for resolved in line_plans:
            resolved_plans.append((line_number, resolved, files.hash_values(str(resolved.repo.root), arguments)))
    state_path = repo.local_dir / "batches" / files.hash_values(str(path.resolve()), action, projects)
    plan_names = _read_plan_names(state_path)
    items: dict[str, BatchItem] = {}
    for line_number, resolved, key in resolved_plans:
        plan = _load_plan(resolved.repo, plan_names[key]) if key in plan_names else None
        if not plan or plan.state == "cancelled":
            with PlanService.create_plan(resolved, options, NON_INTERACTIVE) as context:
                plan = context.plan
            plan_names[key] = plan.name
            files.write_atomically(state_path, json.dumps(plan_names).encode(), is_durable=True)
        elif plan.state not in ("complete", "applied", "queued") and not plan.is_running:
            amendment = replace(options, base=None, include_uncommitted=False, attachments={}, invariants=[], allow=[])
            with open_plan_context(plan, NON_INTERACTIVE) as context:
                amend_plan(context, amendment)
                plan = context.plan
        items.setdefault(key, BatchItem(line_number, plan))
    return list(items.values())


def _reject_structured_strings(line_values: dict[str, Any], arguments: dict[str, Any]) -> None:
    """Raise if a JSON object or array became the text of a string argument. `arguments` omits the goal."""
    for name, value in line_values.items():
        if isinstance(value, dict | list) and isinstance(arguments.get(name, ""), str):
            message = f"{name}: expected a string, not a JSON {'object' if isinstance(value, dict) else 'array'}."
            raise Error("bad_arguments", message, "Write the value in quotes.", EXIT_USAGE)


def _read_plan_names(path: Path) -> dict[str, str]:
    """Return the name of the plan that an earlier run created for each line, by the hash of its arguments."""
    hint = (
        t"It lists the plans of this batch. Remove from the input each line that has a plan in"
        t" {PlanCommand('list', plan_id='')}, so that none runs twice, and delete the state file."
    )
    plan_names = files.read_json(path, dict[str, Any](), hint)
    if not all(isinstance(name, str) and re.fullmatch(PLAN_NAME_PATTERN, name) for name in plan_names.values()):
        raise Error("damaged_state", f"The state file {path} is damaged.", hint)
    return plan_names


def _load_plan(repo: Repo, name: str) -> Plan | None:
    """Return None if the plan was deleted. An unreadable plan raises, since a replacement would duplicate it."""
    try:
        return PlanStore(repo).load_plan(name)
    except NoSuchPlanError:
        return None


def queue_batch(items: list[BatchItem], should_publish: bool) -> Generator[tuple[BatchItem, str]]:
    for item in items:
        with open_plan_context(item.plan, NON_INTERACTIVE) as context:
            PlanService(context).queue_plan(should_publish)
        yield replace(item, plan=context.plan), ""


def run_batch_locally(items: list[BatchItem], job_count: int, flags: list[str]) -> Generator[tuple[BatchItem, str]]:
    """Run each plan in a child process. Yield each as it ends, with its error message."""
    commands = []
    for plan in (item.plan for item in items):
        timeout = _compute_timeout(load_plan_config(plan), len(plan.record.checks), job_count)
        commands.append(ChildCommand(plan.repo.root, ["plan", "execute", plan.name, *flags], timeout))
    with closing(run_commands(commands, job_count)) as results:
        for index, message in results:
            yield items[index].reload_plan(), message


def _compute_timeout(config: Config, check_count: int, job_count: int) -> float:
    """Return the seconds after which a plan's process has exceeded all its own limits.

    `plan.max_time` applies to importing the review, running and publishing. An apply waits for the other jobs' checks.
    """
    return float(3 * config["plan.max_time"] + job_count * (check_count + 1) * config["plan.check_timeout"])


def run_batch_on_dask(items: list[BatchItem], address: str, flags: list[str]) -> Generator[tuple[BatchItem, str]]:
    try:
        import distributed
    except ImportError:
        hint = "Install CleverAgents with its `dask` extra."
        raise Error("no_dask", "--scheduler needs Dask.", hint, EXIT_USAGE) from None
    dask: Any = distributed
    try:
        client = dask.Client(address, timeout=20)
    except (OSError, ValueError) as error:
        raise Error("no_dask", f"No Dask scheduler answers at {address}: {error}", "Check the address.") from None
    with client:
        tasks = {}
        for item, _ in queue_batch(items, should_publish=True):
            Remote.from_name(repo := item.plan.repo, "origin")
            # Remove any token from the URL: it is for this host only, and each worker has its own credentials.
            url = re.sub(r"^(https?://)[^/]*@", r"\1", repo.git("ls-remote", "--get-url", "origin"))
            url = str(repo.root / url) if (repo.root / url).exists() else url
            task = client.submit(run_dask_task, url, item.plan.name, len(item.plan.record.checks), flags, pure=False)
            tasks[task] = item
        for task in dask.as_completed(tasks):
            fetch_branches(tasks[task].plan.repo, "origin")
            yield tasks[task].reload_plan(), str(task.exception() or task.result())


def run_dask_task(url: str, name: str, check_count: int, flags: list[str]) -> str:
    """Run `worker` on the plan `name`, in this thread's reusable clone of `url`. Return the error message, if any."""
    clone = files.get_state_dir() / "clones" / f"{files.hash_values(url)}-{os.getpid()}-{threading.get_ident()}"
    try:
        if clone.exists():
            Git(clone)("pull", "--quiet", "--ff-only")
        else:
            clone.parent.mkdir(parents=True, exist_ok=True)
            Git(clone.parent)("clone", "--quiet", "--", url, str(clone))
        timeout = _compute_timeout(Config(clone), check_count, job_count=1)
    except Error as error:
        return error.message
    arguments = ["worker", name, "--once", "--lease", DASK_LEASE_DURATION, *flags]
    [(_, message)] = run_commands([ChildCommand(clone, arguments, timeout)], max_parallel=1)
    return message


def _create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if duplicates := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {duplicates[0]!r} occurs more than once.")
    return dict(pairs)


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value.")


def _read_batch_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    def create_error(line_number: int, problem: object) -> Error:
        hint = "Write one JSON object of arguments per line, in UTF-8."
        return Error("bad_arguments", f"{path}:{line_number}: {problem}", hint, EXIT_USAGE)

    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if line_number > MAX_BATCH_LINES:
                raise create_error(line_number, f"a batch has {MAX_BATCH_LINES:,} lines at most.")
            try:
                if not (text := line.decode("utf-8-sig").strip()):
                    continue
                values = json.loads(text, object_pairs_hook=_create_object, parse_constant=_reject_constant)
            except (ValueError, RecursionError) as error:
                raise create_error(line_number, error) from None
            if not isinstance(values, dict):
                raise create_error(line_number, "this is not an object.")
            yield line_number, {name: value for name, value in values.items() if value is not None}
