"""The entry point, and the only handler that converts an exception to output and an exit code."""

import gc
import os
import re
import sys
from contextlib import suppress
from itertools import pairwise, takewhile
lazy import traceback

import click

from cleveragents import __version__
from cleveragents.cli import base, output
from cleveragents.cli.commands import (
    chat,
    completion,
    config,
    decisions,
    definition_kinds,  # noqa: F401  (registers subcommands)
    definitions,
    demo,
    diff,
    evals,
    inspect,
    maintenance,
    merge,
    run,
    serve,
    standalone,  # noqa: F401  (registers subcommands)
    stats,
    triggers,
)
from cleveragents.core import signals, tracing
from cleveragents.core.constants import DISABLE_PLUGINS_VARIABLE
from cleveragents.core.errors import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, EXIT_WAITING, Error
lazy from cleveragents.core import files
lazy from cleveragents.core.config import Config
lazy from cleveragents.core.redaction import redact_text


@click.group("cli", cls=base.CliGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="cleveragents", message="%(prog)s %(version)s")
@click.pass_obj
def cli(is_help_request: bool) -> None:
    """Run a task in any git repo, and get the result as a checked branch."""
    if not output.OutputSettings.format and not is_help_request:
        with suppress(Error):  # an invalid config file is reported by the command that needs it
            output.OutputSettings.format = Config(None)["core.format"]


@click.group("plan", cls=base.CliGroup)
def plan_group() -> None:
    """Review, apply and steer plans.

    PLAN is an id, a short id, a slug, a branch, or a unique prefix of one. It defaults to the current worktree's
    plan, or else to the only open plan.
    """


def _add_commands(group: click.Group, *commands: click.Command) -> None:
    for command in commands:
        group.add_command(command)


_add_commands(plan_group, stats.list_plans, inspect.show_status, inspect.show_log, inspect.show_trace)
_add_commands(plan_group, inspect.show_worktree_path, inspect.show_artifacts, inspect.replay_tool_calls, diff.show_diff)
_add_commands(plan_group, merge.apply_plans, merge.publish_plan, merge.sync_with_target, merge.revert_plan)
_add_commands(plan_group, merge.cancel_plan, run.execute_plan, run.use_action, run.create_draft, run.prompt_plan)
_add_commands(plan_group, run.pause_plan, run.resume_paused_plan, run.approve_request, run.deny_request)
_add_commands(plan_group, decisions.show_decision_tree, decisions.explain_decision, decisions.correct_decision)
_add_commands(plan_group, decisions.roll_back_plan, decisions.compare_attempts)
_add_commands(cli, run.run_goal, plan_group, demo.run_demo, evals.run_evals, completion.print_completion_script)
_add_commands(cli, decisions.show_line_origin, chat.start_chat, chat.session_group, serve.serve_http, serve.serve_mcp)
_add_commands(cli, stats.show_stats, config.init_repo, config.config_group, config.trust_repo, triggers.hooks_group)
_add_commands(cli, triggers.watch_files, triggers.run_worker, maintenance.run_doctor, maintenance.collect_garbage)
_add_commands(cli, maintenance.uninstall_from_repo, *definitions.GROUPS.values(), definitions.print_schema)


def main() -> None:
    gc.set_threshold(50_000)  # imports allocate many objects and no garbage
    os.environ[DISABLE_PLUGINS_VARIABLE] = "__all__"  # pydantic would read the metadata of every installed package
    signals.install_handlers()
    # The parent may have closed these streams. Reopening them in order stops other files from taking descriptors 0-2.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    try:
        exit_code = _run_cli(sys.argv[1:])
        sys.stdout.flush()
    except signals.SignalInterrupt:
        exit_code = EXIT_INTERRUPTED
    except OSError as error:
        exit_code = EXIT_FAILED
        if not isinstance(error, BrokenPipeError):
            with suppress(OSError):
                output.print_status(("Error: ", "red"), f"The output could not be written: {error.strerror}.")
    with suppress(OSError, signals.SignalInterrupt):
        for warning in tracing.flush_spans():
            output.print_status((warning, "yellow"))
        sys.stderr.flush()
    # All output is flushed. Skip interpreter shutdown, which takes as long as a short plan.
    os._exit(exit_code)


def _run_cli(args: list[str]) -> int:
    if args[:1] == ["help"]:
        args = [*args[1:], "--help"]
    # A usage error can occur before click has parsed --format or --trace-json.
    options = takewhile(lambda arg: arg != "--", args)
    tokens = [token for arg in options for token in (arg.split("=", 1) if arg.startswith("--format=") else [arg])]
    for option, value in pairwise(tokens):
        if option == "--format" and value.lower() in output.FORMATS:
            output.OutputSettings.format = value.lower()
    output.OutputSettings.trace_json = "--trace-json" in tokens
    program_name = {"agents": "agents", "git-agents": "git agents"}.get(os.path.basename(sys.argv[0]), "cleveragents")
    try:
        return cli.main(args, prog_name=program_name, standalone_mode=False, obj="--help" in tokens) or 0
    except SystemExit as exit_request:  # click raises it after shell completion and on a closed pipe
        return exit_request.code if isinstance(exit_request.code, int) else EXIT_FAILED
    except click.exceptions.NoArgsIsHelpError as error:
        if not output.is_structured():
            error.show()
            return EXIT_USAGE
        failure: Error = base.UsageError("A command is missing.", f"See `{error.ctx.command_path} --help`.")
    except click.ClickException as error:
        failure = base.UsageError(*_explain_usage_error(error, args))
    except click.Abort, signals.SignalInterrupt:
        failure = Error("interrupted", "Interrupted.", "Run the command again to resume.", EXIT_INTERRUPTED)
    except BrokenPipeError:
        raise
    except OSError as error:
        hint = "Nothing is lost. Fix the cause, such as a full disk, and run the command again."
        failure = Error("system_error", str(error), hint)
    except Error as error:
        failure = error
    except Exception as error:
        if os.environ.get("CLEVERAGENTS_DEBUG"):
            raise
        log_path = files.get_state_dir() / "debug.log"
        with suppress(OSError):
            files.write_atomically(log_path, redact_text(traceback.format_exc()).encode(errors="replace"))
        hint = f"Your plans are safe. This is a bug in CleverAgents: report it with the traceback in {log_path}."
        failure = Error("internal_error", f"{type(error).__name__}: {error}", hint)
    result = base.serialize_error(failure)
    if output.is_structured():
        output.print_result(result)
    base.print_error(result["error"], is_waiting=failure.exit_code in (EXIT_WAITING, EXIT_INTERRUPTED))
    return failure.exit_code


def _explain_usage_error(error: click.ClickException, args: list[str]) -> tuple[str, str]:
    """Return the message and the hint for click's `error`."""
    context, message = getattr(error, "ctx", None), error.format_message().replace("\n\t", " ")
    command_path = context.command_path if context else "cleveragents"
    options_with_spaces = [arg for arg in args if " " in arg.partition("=")[0]]
    if isinstance(error, click.NoSuchOption) and any(arg.startswith(error.option_name) for arg in options_with_spaces):
        return message, "Text that starts with a dash goes last, after `--`."
    if context and context.command.name in ("run", "prompt", "new") and "unexpected extra" in message:
        return message, f"Put the text in quotes, or see `{command_path} --help`."
    if context and not context.parent and (match := re.match(r"No such command ['\"](.*?)['\"]\.", message)):
        if match[1] in plan_group.commands:
            return match[0], f"It is `{command_path} plan {match[1]}`."
        if " " in match[1]:
            return match[0], f'A goal goes after `run`: {command_path} run "GOAL"'
    return message, f"See `{command_path} --help`."
