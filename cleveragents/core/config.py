"""Settings. In order of precedence: flags, the environment, the project, the repo's file, the user's file, defaults."""

import math
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, Literal

from cleveragents.core import files
from cleveragents.core.errors import EXIT_USAGE, Error

type SettingValues = Mapping[str, Any]
REPO_CONFIG_PATH = ".cleveragents/config.toml"
MAX_CONFIG_BYTES = 2**20
COMMITTED_ENCODING_HINT = "Save the file as UTF-8 and commit it, then start a new plan: it is read from a commit."


def parse_text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("expected a non-empty string")
    return value.strip()


def parse_text_list(value: object) -> list[str]:
    return [parse_text(item) for item in value] if isinstance(value, list) else [parse_text(value)] if value else []


def parse_comma_list(value: object) -> list[str]:
    return parse_text_list(value.split(",") if isinstance(value, str) and value else value)


def parse_integer(value: object, minimum: int = 0) -> int:
    if not re.fullmatch(r"\d{1,9}", str(value).strip(), re.ASCII) or int(str(value)) < minimum:
        raise ValueError(f"expected an integer, {minimum} or more")
    return int(str(value))


def parse_dollars(value: object) -> float:
    match = re.fullmatch(r"\$?(\d*\.?\d+(?:e-?\d+)?)", str(value).strip())
    if not match or not 0 < float(match[1]) < math.inf:
        raise ValueError("expected an amount in US dollars above 0, such as 2.50")
    return float(match[1])


def parse_seconds(value: object) -> float:
    units = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
    text = str(value).lower().replace(" ", "")
    total = sum(float(number) * units[unit] for number, unit in re.findall(r"(\d*\.?\d+)([smhd]?)", text))
    if not re.fullmatch(r"\d*\.?\d+|(\d+(\.\d+)?[smhd])+", text) or not 0 < total <= 365 * 86400:
        raise ValueError("expected a duration of up to a year, such as 90s, 20m or 1h30m")
    return total


def parse_boolean(value: object) -> bool:
    return create_choice_parser("true", "false", "1", "0", "yes", "no")(value) in ("true", "1", "yes")


def create_choice_parser(*choices: str) -> Callable[[object], str]:
    def parse_choice(value: object) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return choice

    return parse_choice


@dataclass(frozen=True)
class SettingSpec:
    parser: Callable[[object], Any]
    default: object
    help: str
    # Whether a repo's config file may set it. A cloned repo must not redirect API keys or extend a plan's permissions.
    allowed_in_repo: Literal["yes", "if trusted", "never"] = "yes"


TrustedSpec = partial(SettingSpec, allowed_in_repo="if trusted")
UserOnlySpec = partial(SettingSpec, allowed_in_repo="never")

OUTPUT_FORMATS = ("rich", "color", "table", "plain", "json", "yaml")
FORGE_KINDS = ("auto", "github", "gitea", "gitlab", "none")
SANDBOX_MODES = ("auto", "off", "bubblewrap", "landlock", "seatbelt")
parse_positive_integer = partial(parse_integer, minimum=1)
parse_api = create_choice_parser("responses", "chat")
PROVIDER_PARSERS = {"base_url": parse_text, "key_env": parse_text, "key_command": parse_text, "api": parse_api}
SETTING_SPECS = {
    "core.format": UserOnlySpec(create_choice_parser(*OUTPUT_FORMATS), None, "Default output format."),
    "core.allowed_secrets": TrustedSpec(parse_comma_list, [], "Labels of detected secrets that are false positives."),
    "plan.automation_profile": TrustedSpec(parse_text, "trusted", "Automation profile for actions that specify none."),
    "plan.escalation_actor": TrustedSpec(parse_text, None, "Stronger actor to use after the repair limit is reached."),
    "plan.checks": SettingSpec(parse_text_list, [], "Commands that must pass, for plans created without --check."),
    "plan.check_timeout": SettingSpec(parse_seconds, "30m", "Timeout for one check."),
    "plan.max_turns": TrustedSpec(parse_positive_integer, 500, "Maximum model calls before a plan pauses."),
    "plan.max_cost": TrustedSpec(parse_dollars, 10, "Maximum cost in US dollars before a plan pauses."),
    "plan.max_time": TrustedSpec(parse_seconds, "2h", "Maximum run time before a plan pauses."),
    "plan.max_rounds": SettingSpec(parse_positive_integer, 40, "Maximum rounds before a plan pauses."),
    "plan.max_idle_rounds": SettingSpec(
        parse_positive_integer, 6, "Maximum consecutive rounds with no change to code or todos before a plan pauses."
    ),
    "plan.max_repairs": SettingSpec(parse_integer, 3, "Maximum times that the agent is asked to fix failing checks."),
    "plan.max_revisions": SettingSpec(parse_integer, 3, "Maximum strategy revisions after the repair limit."),
    "plan.max_depth": TrustedSpec(parse_integer, 3, "Maximum nesting depth of subplans."),
    "plan.max_running": TrustedSpec(parse_positive_integer, 2, "Maximum concurrent triggered plans. Others wait."),
    "plan.max_daily_cost": TrustedSpec(parse_dollars, 20, "Maximum daily cost of triggered plans, in US dollars."),
    "plan.max_daily_plans": TrustedSpec(parse_positive_integer, 50, "Maximum triggered plans per day."),
    "provider.model": SettingSpec(parse_text, None, "Default model, as provider/name."),
    "provider.base_url": UserOnlySpec(parse_text, None, "Base URL of the model API."),
    "provider.api": SettingSpec(parse_api, None, "OpenAI protocol to use: responses or chat."),
    "provider.key_command": UserOnlySpec(parse_text, None, "Command that prints the API key."),
    "provider.timeout": SettingSpec(parse_seconds, "5m", "Idle timeout after which a request is retried."),
    "provider.retries": SettingSpec(parse_integer, 5, "Maximum retries of a failed request."),
    "provider.max_output_tokens": SettingSpec(parse_positive_integer, None, "Maximum tokens in one model response."),
    "context.max_tokens": SettingSpec(
        parse_positive_integer, 150_000, "Token count at which a conversation is compacted, if its window is larger."
    ),
    "context.note_tokens": SettingSpec(parse_integer, 500, "Token budget for the repo's notes."),
    "forge.kind": SettingSpec(create_choice_parser(*FORGE_KINDS), "auto", "Type of server that hosts the remote."),
    "forge.url": UserOnlySpec(parse_text, None, "The only server that receives token variables such as GITEA_TOKEN."),
    "index.enabled": SettingSpec(parse_boolean, True, "Whether the prompt includes an outline of the repo."),
    "index.max_tokens": SettingSpec(parse_integer, 250, "Token budget for the outline."),
    "index.exclude": SettingSpec(parse_comma_list, [], "Globs of paths to omit from the outline."),
    "sandbox.mode": UserOnlySpec(create_choice_parser(*SANDBOX_MODES), "auto", "Sandbox backend for commands."),
    "sandbox.network": TrustedSpec(parse_boolean, False, "Whether commands may use the network."),
    "sandbox.setup": TrustedSpec(parse_text, None, "Command that installs dependencies. It has network access."),
    "sandbox.pass_env": UserOnlySpec(parse_comma_list, [], "Secret-looking environment variables to pass to commands."),
    "sandbox.readable": UserOnlySpec(parse_comma_list, [], "Additional directories that commands may read."),
}


def get_default(key: str) -> Any:
    spec = SETTING_SPECS.get(key)
    return None if spec is None or spec.default is None else spec.parser(spec.default)


def is_more_permissive(key: str, value: Any, user_value: Any = None) -> bool:
    """Return whether a repo's `value` for `key` permits more than `user_value` or, if that is None, the default."""
    user_value = get_default(key) if user_value is None else user_value
    if SETTING_SPECS[key].allowed_in_repo != "if trusted":
        return False
    if key == "plan.automation_profile":
        value, user_value = value.removeprefix("builtin/"), user_value.removeprefix("builtin/")
        return value not in (user_value, "manual", *(("supervised", "cautious") if user_value == "trusted" else ()))
    return bool(value != user_value if isinstance(value, str | list) else value > user_value)


def get_variable_name(key: str) -> str:
    return "CLEVERAGENTS_" + key.replace(".", "_").upper()


def get_user_config_path() -> Path:
    return files.get_user_dir() / "config.toml"


def require_setting(key: str, source: str) -> SettingSpec:
    if (match := re.fullmatch(r"providers\.[\w-]+\.(\w+)", key)) and match[1] in PROVIDER_PARSERS:
        return UserOnlySpec(PROVIDER_PARSERS[match[1]], None, "Setting of a named provider.")
    if not (spec := SETTING_SPECS.get(key)):
        suggestions = get_close_matches(key, SETTING_SPECS, n=1)
        hint = f"Did you mean {suggestions[0]}?" if suggestions else "`cleveragents config list` shows the keys."
        raise Error("bad_config", f"{source}: unknown key {key}.", hint, EXIT_USAGE)
    return spec


def parse_setting(key: str, value: object, source: str) -> Any:
    try:
        return require_setting(key, source).parser(value)
    except ValueError as error:
        raise Error("bad_config", f"{source}: {key} is {value!r}: {error}.", "Correct the value.", EXIT_USAGE) from None


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise Error("bad_config", f"{path} is larger than 1 MiB.", "Make it smaller.", EXIT_USAGE)
    return decode_text(path.read_bytes(), str(path))


def decode_text(data: bytes, source: str, hint: str = "Save the file as UTF-8.") -> str:
    """Decode UTF-8, drop a BOM and normalize line ends. For any other encoding, raise an error that names `source`."""
    if b"\0" in data or data.startswith((b"\xff\xfe", b"\xfe\xff")):
        line = data.count(b"\n", 0, max(data.find(b"\0"), 0)) + 1
        raise Error("bad_config", f"{source}:{line}: not UTF-8 text: it is UTF-16, UTF-32 or binary.", hint, EXIT_USAGE)
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"{source}:{line}: not UTF-8 text: the byte 0x{error.object[error.start]:02X} is invalid."
        raise Error("bad_config", message, hint, EXIT_USAGE) from None


def normalize_key(key_path: Sequence[str]) -> str:
    """Return the setting that a TOML key path names. Case is ignored, and `-` is read as `_`."""
    key = ".".join(key_path).lower()
    return key if key.startswith("providers.") else key.replace("-", "_")


def read_config_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    content = read_text(path)
    try:
        sections = tomllib.loads(content)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Error("bad_config", f"{path}: {error}", "Correct the TOML there.", EXIT_USAGE) from None
    values = {}
    for key_path, value in walk_table(sections):
        key = normalize_key(key_path)
        match = re.search(rf"^[^#\n]*\b{re.escape(key_path[-1])}\W*=", content, re.MULTILINE)
        line = content.count("\n", 0, match.start()) + 1 if match else 1
        if key in values:
            message = f"{path}:{line}: {key} is set twice, in different spellings."
            raise Error("bad_config", message, "Remove one of them.", EXIT_USAGE)
        values[key] = parse_setting(key, value, f"{path}:{line}")
    return values


def walk_table(table: dict[str, Any], parent_keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the key path and the value of each entry of `table` that is not a table."""
    for name, value in table.items():
        if isinstance(value, dict) and len(parent_keys) < 3:
            yield from walk_table(value, (*parent_keys, name))
        else:
            yield (*parent_keys, name), value


class Config:
    def __init__(self, root: Path | None, flags: SettingValues = {}, project_values: SettingValues = {}) -> None:
        self.flags, self.project_values = flags, project_values
        repo_file = root / REPO_CONFIG_PATH if root else None
        # If `root` is the home directory, the repo's file is the user's file, and counts only as the latter.
        self.repo_file = repo_file if repo_file and repo_file != get_user_config_path().resolve() else None
        file_values = read_config_file(self.repo_file) if self.repo_file else {}
        self.ignored_keys = [key for key in file_values if require_setting(key, "").allowed_in_repo == "never"]
        self.repo_values = {key: value for key, value in file_values.items() if key not in self.ignored_keys}
        self.user_values = read_config_file(get_user_config_path())

    def __getitem__(self, key: str) -> Any:
        return next(self.iter_sources(key))[1]

    def iter_sources(self, key: str) -> Iterator[tuple[str, Any]]:
        """Yield (source, value) for each source that sets `key`, in order of precedence."""
        if key in self.flags:
            yield "flag", self.flags[key]
        if value := os.environ.get(variable := get_variable_name(key)):
            yield variable, parse_setting(key, value, variable)
        if key in self.project_values:
            yield "project", self.project_values[key]
        for path, values in ((self.repo_file, self.repo_values), (get_user_config_path(), self.user_values)):
            if key in values:
                yield str(path), values[key]
        yield "default", get_default(key)

    def get_section(self, name: str) -> dict[str, Any]:
        return {key.partition(".")[2]: self[key] for key in SETTING_SPECS if key.startswith(f"{name}.")}

    @property
    def providers(self) -> dict[str, dict[str, Any]]:
        names = {key.split(".")[1] for key in self.user_values if key.startswith("providers.")}
        return {name: {key: self[f"providers.{name}.{key}"] for key in PROVIDER_PARSERS} for name in sorted(names)}

    @property
    def requested_permissions(self) -> dict[str, Any]:
        """The values in the repo's file that are more permissive than the user's settings."""
        items = self.repo_values.items()
        return {key: value for key, value in items if is_more_permissive(key, value, self.user_values.get(key))}
