"""The options that a user passes to start or change a plan, and the plan's local state files."""

import base64
import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cleveragents.core import files, redaction
from cleveragents.core.errors import EXIT_USAGE, Error, PlanCommand
from cleveragents.plans.check import Check
from cleveragents.plans.plan import Plan
from cleveragents.providers.protocol import Image
from cleveragents.tools import images
from cleveragents.tools.text import DecodedText, replace_surrogates

MAX_TEXT_BYTES = 512 * 1024  # for a goal or an attachment
MAX_ATTACHMENTS = 20


@dataclass(frozen=True)
class PlanOptions:
    directory: str = ""  # the command's working directory, relative to the repo's root
    model: str | None = None
    actors: dict[str, str] = field(default_factory=dict)  # by role, such as "execution_actor"
    allow: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    invariants: list[str] = field(default_factory=list)
    attachments: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # config keys, from flags
    base: str | None = None
    target: str | None = None  # defaults to `base` if that is a branch, or else to the current branch
    include_uncommitted: bool = False
    allow_subplans: bool = False
    is_queued: bool = False  # another process will run the plan

    def build_checks(self) -> list[Check]:
        if not all(command.strip() for command in self.checks):
            hint = "Give it a command, such as --check 'pytest -q'."
            raise Error("bad_check", "A --check is empty.", hint, EXIT_USAGE)
        if secrets := [secret for command in self.checks for secret in redaction.find_secrets(command)]:
            message = f"A --check contains a credential ({secrets[0].label}), and checks are written in the plan file."
            raise Error("bad_check", message, "Put it in a variable, and name that in sandbox.pass_env.", EXIT_USAGE)
        return [Check(command=command, folder=self.directory) for command in dict.fromkeys(self.checks)]


def read_attachments(paths: list[Path]) -> dict[str, str | Image]:
    attachments: dict[str, str | Image] = {}
    if len(paths) > MAX_ATTACHMENTS:
        message = f"A plan takes {MAX_ATTACHMENTS} attachments at most; got {len(paths)}."
        raise Error("bad_attachment", message, "Attach fewer.", EXIT_USAGE)
    for path in paths:
        with path.open("rb") as file:
            data = file.read(images.MAX_IMAGE_BYTES + 1)
        name = replace_surrogates(f"{path.name} ({len(attachments) + 1})" if path.name in attachments else path.name)
        problem = None
        if media_type := images.detect_media_type(data):
            problem = images.get_rejection_reason(data)
            attachments[name] = Image(media_type=media_type, data=base64.b64encode(data).decode())
        elif len(data) > MAX_TEXT_BYTES:
            problem = f"is over {MAX_TEXT_BYTES // 1024} KiB"
        elif (text := DecodedText.from_bytes(data)) and not data.startswith(b"%PDF-"):
            attachments[name] = redaction.redact_text(replace_surrogates(text.content).replace("\r\n", "\n"))
        else:
            problem = "is neither text nor a PNG, JPEG, GIF or WebP image"
        if problem:
            hint = "Attach a smaller part of it, or convert it."
            raise Error("bad_attachment", f"{path} {problem}.", hint, EXIT_USAGE)
    return attachments


def load_local_state(plan: Plan, name: str) -> dict[str, Any]:
    """Load the state file `name`. It is local, so a fetched record cannot disable the sandbox or apply itself."""
    return read_state_file(plan.local_dir / f"{name}.json")


def read_state_file(path: Path) -> dict[str, Any]:
    command = PlanCommand("execute", plan_id="")
    hint = t"Delete it, and give {command} the plan's options again: rm {shlex.quote(str(path))}"
    return files.read_json(path, {}, hint)


def save_local_state(plan: Plan, **values_by_name: dict[str, Any]) -> None:
    for name, values in values_by_name.items():
        if values:
            content = json.dumps(load_local_state(plan, name) | values).encode()
            files.write_atomically(plan.local_dir / f"{name}.json", content)
