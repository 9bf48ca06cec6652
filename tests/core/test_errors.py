import pickle
import sys

import pytest
from support.forked import ForkedProject

from cleveragents.core.errors import EXIT_USAGE, Error, PlanCommand, format_error, strip_plan_commands
from cleveragents.sandbox.worktree import CheckoutError


@pytest.mark.parametrize("error", [Error("bad_setting", "Cause.", "Hint.", EXIT_USAGE), CheckoutError("disk full")])
def test_unpickle_error_restores_type_and_fields(error):
    restored = pickle.loads(pickle.dumps(error))
    assert type(restored) is type(error)
    assert vars(restored) == vars(error)
    assert str(restored) == str(error)


def test_format_error_spells_commands_for_each_interface():
    hint = t"Run {PlanCommand('apply', '--yes')} or {PlanCommand('list', plan_id='')}."
    error = Error("flagged", "Flagged.", hint)
    assert (
        format_error(error, "abc123").hint == "Run `cleveragents plan apply abc123 --yes` or `cleveragents plan list`."
    )
    assert format_error(error, "abc123", "/").hint == "Run `/apply abc123 --yes` or `/list`."
    assert (
        pickle.loads(pickle.dumps(error)).hint
        == "Run `cleveragents plan apply PLAN --yes` or `cleveragents plan list`."
    )


def test_format_error_leaves_interpolated_text_unchanged():
    path = "{plan}/`cleveragents plan x`"
    assert format_error(Error("bad_plan", "Bad.", t"Delete {path}."), "abc123", "/").hint == f"Delete {path}."


def test_strip_plan_commands_keeps_the_other_sentences():
    resume_hint = t"Resume with {PlanCommand('execute')}."
    assert strip_plan_commands(t"Free some disk space. {resume_hint}") == "Free some disk space."
    assert strip_plan_commands(resume_hint) == ""


def close_stdin_object():
    sys.stdin.close()


def test_internal_error_saves_traceback_in_debug_log(project, home):
    forked = ForkedProject(project.root, project.server)
    result = forked.run_cli("run", "-", exit_code=1, env={"CLEVERAGENTS_DEBUG": None}, prepare=close_stdin_object)
    log_path = home / ".local/state/cleveragents/debug.log"
    assert str(log_path) in result.stderr
    assert "in read_goal" in log_path.read_text()
