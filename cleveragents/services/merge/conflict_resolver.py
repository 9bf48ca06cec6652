"""Resolving merge conflicts with the plan's apply actor."""

import time
from dataclasses import replace

from cleveragents.agent import limits, prompts
from cleveragents.agent.context import AgentReport, RepairLimitError, VerificationResult
from cleveragents.agent.prompts import TaskSpec
from cleveragents.core import signals
from cleveragents.core.errors import ConflictError
from cleveragents.git.merge import BASE_STAGE, OURS_STAGE, THEIRS_STAGE, has_new_markers
from cleveragents.git.objects import SUBMODULE_MODE
from cleveragents.git.repo import format_commit_message
from cleveragents.services.execution import actor_factory
from cleveragents.services.execution.lifecycle import create_agent_context
from cleveragents.services.merge.candidate import MergeCandidate
from cleveragents.services.plan_context import PlanContext
from cleveragents.services.verification import verifier
from cleveragents.services.verification.check_runner import run_checks
from cleveragents.tools.text import DecodedText, truncate_middle

RETRY_HINT = "Nothing was changed. Run the command again, with --resolve or without it."
MAX_CONFLICT_CHARS = 48_000  # in total, for all sides of all files


def resolve_with_agent(context: PlanContext, candidate: MergeCandidate) -> str:
    """Return the resolved tree. The agent works off the plan's branch, so no commit there has conflict markers."""
    plan, repo, merge = context.plan, context.plan.repo, candidate.working_merge
    parents = [plan.head, candidate.incoming_commit]
    start_commit = repo.create_commit(merge.tree, parents, format_commit_message("Merge with conflicts", {}))
    checks = [check for check in plan.record.checks if check.is_blocking and check.is_program]
    with context.create_workspace_factory().open_workspace(start_commit) as workspace:

        def verify_resolution(report: AgentReport) -> VerificationResult:
            tree, sides = workspace.worktree.tree, merge.side_trees.values()
            unresolved = [path for path in merge.conflict_kinds if has_new_markers(repo, path, tree, *sides)]
            relocated = [path for path in merge.relocated_paths if repo.objects.get_entry(tree, path)]
            unresolved += [f"{path} (git made this name up: move or delete the file)" for path in relocated]
            if unresolved:
                problems = prompts.render_prompt("markers_left", paths=prompts.format_bullets(unresolved))
                return VerificationResult(problems, ConflictError(problems, RETRY_HINT))
            verdicts = run_checks(workspace, checks, context.config["plan.check_timeout"])
            if failed := verifier.filter_blocking_failures(verdicts):
                message = f"The agent's resolution fails a check.\n{verifier.format_failures(failed)}"
                problems = verifier.build_repair_prompt(failed, workspace.max_output_chars // 2)
                return VerificationResult(problems, ConflictError(message, RETRY_HINT))
            return VerificationResult()

        check_names = [f"`{check.name}`" for check in checks]
        task = TaskSpec(_build_resolution_goal(candidate), prompts.render_prompt("resolved"), checks=check_names)
        agent_context = replace(create_agent_context(context, workspace), start_tree=workspace.code_tree)
        subtask = agent_context.create_subtask(f"merge {time.time_ns()}", task)
        actor, timeout = plan.record.apply_actor or plan.record.execution_actor, context.config["plan.max_time"]
        try:
            with signals.enforce_timeout(timeout):
                actor_factory.create_actor(context, actor, subtask, "strategist").execute_task(verify_resolution)
        except BaseException as error:
            if workspace.worktree.commit != start_commit:
                ref = plan.create_rescue_ref(workspace.worktree.commit, "merge")
                context.events.emit_note(f"The agent's attempt is kept at {ref}.")
            if isinstance(error, RepairLimitError) and error.verification.final_error:
                raise error.verification.final_error from None
            if isinstance(error, signals.SignalInterrupt) and error.signal_number == signals.TIMEOUT_SIGNAL:
                raise limits.create_limit_error(f"Time limit reached (`plan.max_time` = {timeout:g} s).") from None
            raise
        return workspace.worktree.tree


def _build_resolution_goal(candidate: MergeCandidate) -> str:
    plan, repo, merge = candidate.plan, candidate.plan.repo, candidate.working_merge
    max_chars = max(600, MAX_CONFLICT_CHARS // (3 * len(merge.conflict_kinds)))

    def read_side(path: str, stage: int) -> str:
        if not (entry := merge.stages.get(path, {}).get(stage)):
            return "(no such file)"
        if entry.mode != SUBMODULE_MODE and (text := DecodedText.from_bytes(repo.objects.read_object(entry.id))):
            return truncate_middle(text.content, max_chars) or "(empty)"
        return f"(not text: git object {entry.id}, mode {entry.mode})"

    conflicts = []
    for path, kind in merge.conflict_kinds.items():
        base, ours, theirs = (read_side(path, stage) for stage in (BASE_STAGE, OURS_STAGE, THEIRS_STAGE))
        conflicts.append(prompts.render_prompt("conflict", path=path, kind=kind, base=base, ours=ours, theirs=theirs))
    paths = [path for conflict in merge.conflicts for path in conflict.paths][:200]
    commit_range = f"{candidate.fork.commit}..{candidate.incoming_commit}"
    log = repo.git("log", "-20", "--first-parent", "--format=%B", commit_range, "--", *paths)
    return prompts.render_prompt(
        "resolve",
        ours_label=candidate.target,
        ours_intent=truncate_middle(log.strip(), 6000) or "(none)",
        theirs_label=plan.branch,
        theirs_intent=truncate_middle(f"{plan.record.goal}\n\n{plan.record.summary}".strip(), 6000),
        conflicts=truncate_middle("\n\n".join(conflicts), 2 * MAX_CONFLICT_CHARS),
    )
