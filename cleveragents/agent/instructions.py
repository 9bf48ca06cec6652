"""AGENTS.md files. They are read from the commit that the plan started on, so an agent cannot rewrite its own rules."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from cleveragents.agent import prompts
from cleveragents.core import config
from cleveragents.git.objects import EXECUTABLE_MODE, FILE_MODE, SYMLINK_MODE, TREE_MODE, ObjectStore, TreeEntry
from cleveragents.tools.text import truncate_middle

MAX_INSTRUCTION_CHARS = 32 * 1024


@dataclass
class InstructionFiles:
    objects: ObjectStore
    tree: str
    _text_by_directory: dict[str, str] = field(default_factory=dict)

    def load_for_paths(self, paths: Iterable[str], loaded_directories: set[str]) -> dict[str, str]:
        """Return, outermost first, the instructions by directory that cover `paths`, except `loaded_directories`."""
        directories = {str(directory) for path in paths for directory in PurePosixPath(path + "x").parents}
        for directory in directories - self._text_by_directory.keys():
            self._text_by_directory[directory] = self._read_instructions(directory)
        ordered = sorted(directories - loaded_directories, key=lambda directory: PurePosixPath(directory).parts)
        return {directory: text for directory in ordered if (text := self._text_by_directory[directory])}

    def _read_instructions(self, directory: str) -> str:
        parent = TreeEntry(TREE_MODE, self.tree) if directory == "." else self.objects.get_entry(self.tree, directory)
        if not parent or parent.mode != TREE_MODE:
            return ""
        matches = sorted(child for child in self.objects.iter_entries(parent.id) if child[0].lower() == "agents.md")
        name, entry = matches[0] if matches else ("", None)
        if entry and entry.mode == SYMLINK_MODE:
            target = self.objects.read_object(entry.id).decode(errors="replace")
            entry = self.objects.get_entry(self.tree, posixpath.normpath(posixpath.join(directory, target)))
        if not entry or entry.mode not in (FILE_MODE, EXECUTABLE_MODE):
            return ""
        path = PurePosixPath(directory, name)
        text = config.decode_text(self.objects.read_object(entry.id), str(path), config.COMMITTED_ENCODING_HINT).strip()
        return prompts.render_prompt("guide", path=path, text=truncate_middle(text, MAX_INSTRUCTION_CHARS))
