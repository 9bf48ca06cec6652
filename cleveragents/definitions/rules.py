"""The schemas of `allow`, `ask` and `contract`: what a plan may write, what needs approval, and required calls."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import model_validator

from cleveragents.core.yaml_files import LenientModel, define_field

WriteOperation = Literal[
    "write_file", "create_pr", "create_issue", "comment", "close", "review_request", "push",
    "label_add", "label_remove", "label_create", "label_update",
]  # fmt: skip

# Paths that configure plans, CI and git hooks. A plan may write to one only if an allowance names it explicitly.
PROTECTED_PATHS = (
    ".cleveragents/", ".github/workflows/", ".github/actions/", ".gitea/workflows/", ".forgejo/workflows/",
    ".gitlab-ci.yml", ".gitlab/ci/", ".circleci/", ".buildkite/", ".woodpecker/", ".woodpecker.yml", ".travis.yml",
    ".drone.yml", "azure-pipelines.yml", "bitbucket-pipelines.yml", "jenkinsfile",
    ".husky/", ".githooks/", ".hooks/", ".lefthook/", "lefthook.yml", ".lefthook.yml", ".pre-commit-config.yaml",
)  # fmt: skip


def is_explicit_glob(glob: str, protected_path: str) -> bool:
    """Return whether `glob` names `protected_path`: `.github/**` names the workflows; `**` and `*.yml` do not."""
    return glob.casefold().removeprefix("./").lstrip("/").partition("/")[0] == protected_path.partition("/")[0]


class Allowance(LenientModel):
    op: WriteOperation = define_field("The write operation to allow.")
    paths: list[str] | None = define_field(
        "write_file: globs relative to the repo root; `*.md` matches at any depth. Default: any file.", None
    )
    labels: list[str] | None = define_field("create_pr, create_issue (required): labels or globs; `[]` for none.", None)
    names: list[str] | None = define_field("Label operations: label names or globs.", None)
    on: int | str | None = define_field("Forge operations: an issue or PR number, or an argument that has one.", None)
    max: int | None = define_field("Forge operations: the maximum number of calls.", None, ge=0)

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        has_labels = self.op in ("create_pr", "create_issue")
        if has_labels and self.labels is None:
            raise ValueError(f"{self.op} must have `labels` (write `labels: []` for none)")
        allowed_keys = {"op", "paths"} if self.op == "write_file" else {"op", "on", "max"}
        if has_labels or self.op.startswith("label_"):
            allowed_keys.add("labels" if has_labels else "names")
        if unexpected_keys := self.model_fields_set - allowed_keys:
            raise ValueError(f"{self.op} cannot have `{min(unexpected_keys)}`")
        return self

    def iter_permissions(self) -> Iterator[str]:
        if self.op != "write_file":
            yield f"may {self.op}"
        for glob in self.paths or ():
            if any(is_explicit_glob(glob, protected_path) for protected_path in PROTECTED_PATHS):
                yield f"may write {glob}"


class ApprovalRules(LenientModel):
    tools: list[str] = define_field("Names or globs of the tools whose calls need approval.", [])
    paths: list[str] = define_field("Globs of the files whose writes need approval.", [])
    ops: list[WriteOperation] = define_field("The write operations, as in `allow`, that need approval.", [])


class Contract(LenientModel):
    requires_plan: bool = define_field("The agent must have called `write_todos`.", False)
    required_evidence_tools: list[str] = define_field("The agent must have called each of these successfully.", [])
