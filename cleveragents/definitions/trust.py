"""Trust: a permission that a repo's files request applies only after the user has trusted that exact content."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from cleveragents.core import files
from cleveragents.core.config import Config
from cleveragents.core.errors import Error, UntrustedError
from cleveragents.definitions.registry import DefinitionEntry, DefinitionRegistry
from cleveragents.definitions.schemas import DEFINITION_KINDS
from cleveragents.git.repo import Repo


@dataclass(frozen=True)
class TrustRequest:
    source: str
    permissions: list[str]
    digest: str


def create_setting_request(key: str, value: object) -> TrustRequest:
    digest = hashlib.sha256(json.dumps([key, value]).encode()).hexdigest()
    return TrustRequest("config.toml", [f"sets {key} to {value!r}"], digest)


def create_entry_request(
    registry: DefinitionRegistry, entry: DefinitionEntry, include_unset_variables: bool = False
) -> TrustRequest:
    """Return the permissions that `entry` requests. Any variable may be a secret, so reading a set one counts."""
    if entry.scope != "repo" or not registry.repo:
        return TrustRequest(entry.source, [], entry.digest)
    variables = sorted(entry.variables)
    permissions = [f"reads ${name}" for name in variables if include_unset_variables or name in os.environ]
    permissions += [*entry.static_definition.iter_permissions(), *_iter_indirect_permissions(registry, entry)]
    if entry.kind == "automation-profile":
        user_profiles = registry.load_scope_entries(entry.kind, "user", files.get_user_dir())
        if any(profile.name == entry.name for profile in user_profiles):
            permissions.append("overrides your own profile of that name")
    # A server's scripts run unconfined, so the digest covers their content too.
    servers = getattr(entry.static_definition, "mcp_servers", ())
    scripts = [path.read_bytes() for server in servers for path in server.find_scripts(registry.repo.root).values()]
    digest = "-".join([entry.digest, *(hashlib.sha256(script).hexdigest()[:24] for script in scripts)])
    return TrustRequest(f"{entry.kind} {entry.label}", permissions, digest)


def _iter_indirect_permissions(registry: DefinitionRegistry, entry: DefinitionEntry) -> Iterator[str]:
    """Yield the permissions of the user's own definitions that `entry` uses. A repo's use of them requires trust."""
    reachable = [entry]
    for member in reachable:
        for kind, name in member.static_definition.iter_references():
            if kind not in ("actor", "skill", "tool", "validation"):
                continue
            if (other := registry.find_entry(kind, name)) and other.scope != "repo" and other not in reachable:
                reachable.append(other)
                permissions = list(other.static_definition.iter_permissions())
                permissions += [f"reads ${name}" for name in sorted(other.variables)]
                yield from (f"uses your {kind} {other.name}, which {permission}" for permission in permissions)


def list_registry_requests(registry: DefinitionRegistry) -> list[TrustRequest]:
    """Return the requests of all the repo's definitions, including committed versions that `name@1` can select."""
    requests: dict[str, TrustRequest] = {}
    for kind in DEFINITION_KINDS:
        committed = [entry for entry in registry.list_committed_entries(kind) if entry.version]
        for entry in [*registry.list_entries(kind, include_packs=False), *committed]:
            with suppress(Error):  # an invalid definition cannot run
                requests.setdefault(entry.digest, create_entry_request(registry, entry, include_unset_variables=True))
    return list(requests.values())


def list_config_requests(config: Config) -> list[TrustRequest]:
    return [create_setting_request(key, value) for key, value in config.requested_permissions.items()]


def filter_untrusted(repo: Repo, requests: Iterable[TrustRequest]) -> list[TrustRequest]:
    requests = [request for request in requests if request.permissions]
    trusted = _read_trusted_digests(repo) if requests else set()
    return [request for request in requests if request.digest not in trusted]


def grant_trust(repo: Repo, digests: Iterable[str]) -> None:
    repo.claim_state_dir()
    trusted_digests = sorted({*_read_trusted_digests(repo), *digests})
    files.write_atomically(repo.state_dir / "trusted", "\n".join(trusted_digests).encode())


def format_requests(requests: Iterable[TrustRequest]) -> str:
    return "".join(f"\n  {request.source}: {permission}" for request in requests for permission in request.permissions)


def require_trust(repo: Repo, requests: Iterable[TrustRequest]) -> None:
    if untrusted := filter_untrusted(repo, requests):
        message = f"This repo requests permissions that you have not trusted:{format_requests(untrusted)}"
        raise UntrustedError(message, "Review them, and allow them with `cleveragents trust`.")


def _read_trusted_digests(repo: Repo) -> set[str]:
    path = repo.state_dir / "trusted"
    return set(path.read_text(errors="replace").split()) if path.exists() else set()
