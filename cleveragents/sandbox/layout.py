"""The directories of a sandbox, and the result of a command."""

from dataclasses import dataclass
from pathlib import Path

NETWORK_BUILDS = "network-builds"


@dataclass(frozen=True)
class SandboxLayout:
    checkout: Path  # The user's checkout; never written.
    common_dir: Path  # Commands read only its objects: its config can hold tokens, and it contains the journals.
    slot: Path  # Used by one plan at a time.
    cache: Path  # Shared by all plans of a repo.

    @property
    def worktree(self) -> Path:
        return self.slot / "tree"

    @property
    def git_view(self) -> Path:
        return self.slot / "git"

    @property
    def temp(self) -> Path:
        """The commands' temporary directory, or a symlink to it. Each check has a new one at this path."""
        return self.slot / "tmp"

    @property
    def home(self) -> Path:
        return self.slot / "home"

    @property
    def trash(self) -> Path:
        return self.slot / "discarded"

    @property
    def slot_cache(self) -> Path:
        """The download and build caches of checks and offline commands. It is reset for each plan and each check."""
        return self.slot / "builds"

    @property
    def network_builds(self) -> Path:
        """The build caches of `setup` and of network commands."""
        return self.slot / NETWORK_BUILDS

    @property
    def prebuilt(self) -> Path:
        """Compiled dependencies. They contain the path of `slot_cache`, so they are valid in this slot only."""
        return self.slot / "prebuilt"

    @property
    def skeleton(self) -> Path:
        """The manifests and stubs from which dependencies are prebuilt."""
        return self.slot / "skeleton"


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    output: str
    timed_out: bool
    denial: str | None = None  # Describes a failure that the confinement caused and no code change can fix.
