"""Agent Skills: directories with a SKILL.md, whose body is loaded only when a model requests it."""

import re
from dataclasses import dataclass
from pathlib import Path

from cleveragents.core import config, yaml_files
from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.definitions.registry import REPO_CONFIG_DIRECTORY, DefinitionEntry
from cleveragents.git.repo import Repo
from cleveragents.tools.permissions.paths import GIT_DIRECTORY_PATTERN, ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.text import DecodedText
from cleveragents.tools.tool import FunctionTool
from cleveragents.tools.workspace import Workspace

# The specification's limits.
SKILL_NAME_PATTERN = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")
MAX_DESCRIPTION_CHARS = 1024


@dataclass(frozen=True)
class AgentSkill:
    name: str
    description: str
    directory: Path
    body: str
    repo: Repo | None  # set for a repo's skill, which exposes only the files that git does not ignore


def load_agent_skills(skill: DefinitionEntry, repo: Repo) -> list[AgentSkill]:
    agent_skills, is_repo_skill, base = [], skill.scope == "repo", Path(skill.source).parent
    if is_repo_skill and REPO_CONFIG_DIRECTORY in base.parts:  # a pinned path is outdated if the repo has moved
        base = repo.root / REPO_CONFIG_DIRECTORY / str(base).rpartition(REPO_CONFIG_DIRECTORY)[2].lstrip("/")
    search_roots = [repo.root, base, base.parent] if is_repo_skill else [base, base.parent]
    for raw_path in skill.definition.agent_skill_folders:
        directory = next((path for root in search_roots if (path := root / Path(raw_path).expanduser()).is_dir()), None)
        skill_files = [*sorted(directory.glob("SKILL.md")), *sorted(directory.glob("*/SKILL.md"))] if directory else []
        if not skill_files:
            message = f"agent_skill_folders: there is no SKILL.md in or below {raw_path}"
            raise _create_definition_error(skill.source, message)
        for skill_file in skill_files:
            if is_repo_skill and not skill_file.resolve().is_relative_to(repo.root):
                raise _create_definition_error(skill.source, f"agent_skill_folders: {raw_path} is outside the repo")
            agent_skills.append(_read_skill_file(skill_file, repo if is_repo_skill else None))
    return agent_skills


def create_skill_tool(agent_skills: list[AgentSkill]) -> FunctionTool:
    by_name = {skill.name: skill for skill in agent_skills}

    def use_skill(workspace: Workspace, name: str, file: str = "") -> ToolResult:
        if not (skill := by_name.get(name)):
            raise ToolCallError(f"There is no skill named {name}. The skills are: {', '.join(by_name)}.")
        file_names = _list_skill_files(skill)
        if not file:
            location = f" in {skill.directory.relative_to(skill.repo.root)}/" if skill.repo else ""
            footer = f"\n\n[Its files{location}, which `file` reads: {', '.join(file_names[:100])}]"
            return ToolResult(skill.body + footer if file_names else skill.body)
        if (file := file.removeprefix("./")) not in file_names:
            raise ToolCallError(f"{name} has no file {file}.")
        with (skill.directory / file).open("rb") as stream:
            if not (text := DecodedText.from_bytes(stream.read(config.MAX_CONFIG_BYTES))):
                raise ToolCallError(f"{file} is a binary file.")
        return ToolResult(text.content.replace("\r\n", "\n"))

    tool = FunctionTool("use_skill", use_skill)
    listing = "".join(f"\n- {skill.name}: {skill.description}" for skill in by_name.values())
    tool.description = f"Load a skill's instructions or one of its files, before work that the skill covers:{listing}"
    return tool


def _list_skill_files(agent_skill: AgentSkill) -> list[str]:
    directory, repo = agent_skill.directory, agent_skill.repo
    paths = sorted(path for path in directory.rglob("*") if path.is_file() and path.resolve().is_relative_to(directory))
    if repo:
        options = ("-z", "--cached", "--others", "--exclude-standard")
        unignored_paths = repo.git.read_fields("ls-files", *options, "--", str(directory))
        paths = sorted({repo.root / path for path in unignored_paths} & {path.resolve() for path in paths})
    names = [str(path.relative_to(directory)) for path in paths if path != directory / "SKILL.md"]
    return [name for name in names if not any(map(GIT_DIRECTORY_PATTERN.fullmatch, name.split("/")))]


def _read_skill_file(path: Path, repo: Repo | None) -> AgentSkill:
    if not (match := re.match(r"\s*(---[ \t]*\n.*?)^---[ \t]*$(.*)", config.read_text(path), re.DOTALL | re.MULTILINE)):
        message = "it must begin with `name` and `description` between two lines of ---"
        raise _create_definition_error(f"{path}:1", message)
    frontmatter = yaml_files.parse_yaml(match[1], str(path))
    fields = frontmatter if isinstance(frontmatter, dict) else {}
    name, description = fields.get("name"), fields.get("description")
    if not isinstance(name, str) or not SKILL_NAME_PATTERN.fullmatch(name) or name != path.parent.name:
        message = "`name` must be its directory's name, in lower-case letters, digits and single hyphens"
        raise _create_definition_error(f"{path}:2", message)
    if not isinstance(description, str) or not 0 < len(description.strip()) <= MAX_DESCRIPTION_CHARS:
        raise _create_definition_error(f"{path}:2", f"`description` must have 1 to {MAX_DESCRIPTION_CHARS} characters")
    return AgentSkill(name, " ".join(description.split()), path.parent.resolve(), match[2].strip(), repo)


def _create_definition_error(location: str, message: str) -> Error:
    return Error("bad_definition", f"{location}: {message}.", "Correct the file.", EXIT_USAGE)
