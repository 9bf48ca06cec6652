"""Disable each guard in a copy of the source, and require that its test fails."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
# The files, relative to tests/, in which the tests of the guards are selected.
GUARD_TEST_FILES = [
    "tools/test_allowances.py",
    "tools/test_approvals.py",
    "integration/guards/test_secret_leaks.py",
    "services/verification/test_code_tree.py",
    "core/test_redaction_false_positives.py",
    "integration/guards/test_local_secrets.py",
    "core/test_redaction.py",
    "core/test_redaction_scope.py",
    "core/test_secret_files.py",
    "services/verification/test_verifier.py",
]
VERIFIER, PERMISSIONS = "services/verification/verifier.py", "tools/permissions"
# By guard: its source file, its code, the code that disables it, and the `-k` expression of its test.
GUARDS = {
    "allowances at a call": (
        "tools/builtin/files.py",
        "reason := workspace.allowances.get_denial_reason(path)",
        "False",
        "file_tool_outside",
    ),
    "allowances at commit": ("tools/workspace.py", "self.allowances.get_denial_reason(path)", "None", "external_actor"),
    "allowances at apply": ("plans/review.py", "if policy.get_denial_reason(change.path)", "if False", "revalidates"),
    "both sides of a move": (
        f"{PERMISSIONS}/screening.py",
        "(source in reasons) != (destination in reasons)",
        "False",
        "custom_and_mcp_writes",
    ),
    "protected paths": (f"{PERMISSIONS}/allowances.py", "list(PROTECTED_PATHS)", "[]", "protected_path_write"),
    "labels": ("definitions/rules.py", "has_labels and self.labels is None", "False", "labels_are_required"),
    "approvals": (
        f"{PERMISSIONS}/approvals.py",
        "if topic in self.approved_topics:",
        "if True:",
        "without_terminal_pauses",
    ),
    "contract": (VERIFIER, 'False, f"no successful call', 'True, f"no successful call', "contract_requires"),
    "outputs_schema": (VERIFIER, "check, not problem,", "check, True,", "output_is_validated"),
    "typed verdict": (VERIFIER, "not subtask.state.conversation_event", "True", "without_verdict_call"),
    "confidence": (f"{PERMISSIONS}/approvals.py", "confidence >= setting - 1e-9", "True", "full_auto_applies"),
    "flags": (
        "plans/flags.py",
        "elif old and TEST_PATH_PATTERN.search(path):",
        "elif False:",
        "failing_test and tampering_turn0",
    ),
    "redacted events": ("core/events.py", "**redact_data(fields)", "**fields", "resumed and chat"),
    "redacted stream": (
        "core/redaction/__init__.py",
        "self._buffer = text[split_index:]",
        "split_index = len(text)",
        "each_pattern and 5",
    ),
    "screened blobs": (
        f"{PERMISSIONS}/screening.py",
        "reasons |= find_new_secrets(",
        "find_new_secrets(",
        "permits_false_positive",
    ),
    "screened recovery": (
        "sandbox/recovery.py",
        "selection.included, selection.included)",
        "[], [])",
        "killed_command",
    ),
    "screened history": ("services/merge/apply.py", "if not secrets and not squash:", "if False:", "added_and_removed"),
    "failing closed": (
        "services/plan_context.py",
        "redaction.redact_data(data)) != data",
        "data) != data",
        "fails_closed",
    ),
    "placeholders": (
        "agent/tool_executor.py",
        'redaction.PLACEHOLDER.search(call["arguments"])',
        "False",
        "never_altered",
    ),
    "control sequences": (
        "cli/output.py",
        'return UNSAFE_PATTERN.sub(lambda match: ""',
        'return text or UNSAFE_PATTERN.sub(lambda match: ""',
        "escapes_control_codes",
    ),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_disabled_guard_fails_its_test(guard, tmp_path):
    output = run_patched_test(tmp_path, *GUARDS[guard])
    assert "1 failed" in output, output
    assert "Traceback" not in output, output


def test_unmodified_copy_passes(tmp_path):
    source_path, code, _, selector = GUARDS["allowances at commit"]
    assert "1 passed" in run_patched_test(tmp_path, source_path, code, code, selector)


def run_patched_test(tmp_path, source_path, code, replacement, selector):
    # The copy keeps modification times and bytecode, so only the patched file is recompiled.
    shutil.copytree(ROOT / "cleveragents", tmp_path / "cleveragents")
    file = tmp_path / "cleveragents" / source_path
    source = file.read_text()
    assert source.count(code) == 1, f"{source_path} has changed: update this guard's row"
    file.write_text(source.replace(code, replacement))
    options = ["-x", "--tb=line", "-k", selector, "-p", "no:cacheprovider", f"--basetemp={tmp_path}/runs"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *(ROOT / "tests" / path for path in GUARD_TEST_FILES), *options],
        cwd=tmp_path,
        env=environment | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    return process.stdout + process.stderr
