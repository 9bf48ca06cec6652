"""Merge trees without a working tree, and resolve their conflicts."""

import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cleveragents.git.objects import EXECUTABLE_MODE, FILE_MODE, TreeEntry, parse_stage_row
from cleveragents.git.repo import Repo

MergeSide = Literal["ours", "theirs"]
BASE_STAGE, OURS_STAGE, THEIRS_STAGE = 1, 2, 3  # git's stage numbers
CONFLICT_MARKER = re.compile(rb"^(?:<{7,}|>{7,}|\|{7,}) \S|^(?:<{7}|>{7})\r?$", re.MULTILINE)


@dataclass(frozen=True)
class TreeConflict:
    kind: str  # git's name for it, such as "contents" or "modify/delete"
    paths: list[str]


@dataclass(frozen=True)
class TreeMerge:
    tree: str  # includes conflict markers, as a checkout would
    side_trees: dict[MergeSide, str]
    conflicts: list[TreeConflict]
    stages: dict[str, dict[int, TreeEntry]]  # for each unmerged path

    @property
    def conflict_kinds(self) -> dict[str, str]:
        kinds = dict.fromkeys(self.stages, "contents")
        for conflict in self.conflicts:
            for path in [path for path in conflict.paths if path in self.stages] or conflict.paths[:1]:
                if kinds.get(path, "contents") == "contents":
                    kinds[path] = conflict.kind
        return kinds

    @property
    def relocated_paths(self) -> list[str]:
        """The `name~side` paths that git generated for files that collide with a directory or a symlink."""
        groups = [item.paths for item in self.conflicts if item.kind in ("file/directory", "distinct modes")]
        return [path for paths in groups for path in paths if any(path.startswith(f"{other}~") for other in paths)]


def create_synthetic_commit(repo: Repo, tree: str, *parents: str) -> str:
    """Return a commit of `tree` for use as merge input. Its id is deterministic, so a repeat adds no object."""
    identity = "CleverAgents <cleveragents@localhost> 4000000000 +0000"
    return repo.objects.write_commit(tree, parents, "Merge input", identity, identity)


def merge_trees(
    repo: Repo, base: str, ours: str, theirs: str, labels: tuple[str, str] = ("ours", "theirs")
) -> TreeMerge:
    """Merge the trees `ours` and `theirs` over the tree `base`. (`merge-tree --merge-base` needs git 2.40.)"""
    if base in (ours, theirs):
        return TreeMerge(theirs if base == ours else ours, {"ours": ours, "theirs": theirs}, [], {})
    root = create_synthetic_commit(repo, base)
    our_commit, their_commit = (create_synthetic_commit(repo, tree, root) for tree in (ours, theirs))
    return merge_commits(repo, our_commit, their_commit, labels)


def merge_commits(repo: Repo, ours: str, theirs: str, labels: tuple[str, str]) -> TreeMerge:
    """Merge the commits `ours` and `theirs`. `labels` name the two sides in conflict markers."""
    fields = iter(repo.git.read_fields("merge-tree", "--write-tree", "-z", ours, theirs, ok_codes=(0, 1)))
    tree, labels_by_commit = next(fields), dict(zip((ours, theirs), labels, strict=True))

    def relabel_path(path: str) -> str:
        """Replace the commit id in a relocated path, `name~side`, with that side's label."""
        name, _, side = path.rpartition("~")
        return f"{name}~{labels_by_commit[side].replace('/', '_')}" if side in labels_by_commit else path

    stages: dict[str, dict[int, TreeEntry]] = defaultdict(dict)
    while row := next(fields, ""):
        path, stage, stage_entry = parse_stage_row(row)
        stages[path][stage] = stage_entry
    conflicts = []
    while count := next(fields, ""):
        paths = [relabel_path(next(fields)) for _ in range(int(count))]
        kind, _message = next(fields), next(fields)
        if kind.startswith("CONFLICT"):
            conflicts.append(TreeConflict(kind.partition("(")[2].rstrip(")"), paths))
    relabeled: dict[str, TreeEntry | None] = {}
    for path in stages:
        if (entry := repo.objects.get_entry(tree, path)) and entry.mode in (FILE_MODE, EXECUTABLE_MODE):
            data = repo.objects.read_object(entry.id)
            for commit, label in labels_by_commit.items():
                data = data.replace(commit.encode(), label.encode(errors="replace"))
            entry = TreeEntry(entry.mode, repo.objects.write_object(data))
        relabeled |= {path: None, relabel_path(path): entry}
    trees: dict[MergeSide, str] = {"ours": repo.objects.get_tree_id(ours), "theirs": repo.objects.get_tree_id(theirs)}
    relabeled_stages = {relabel_path(path): entries for path, entries in stages.items()}
    return TreeMerge(repo.objects.edit_tree(tree, relabeled), trees, conflicts, relabeled_stages)


def resolve_conflicts(repo: Repo, merge: TreeMerge, side: MergeSide) -> str:
    """Return the tree of `merge` with every conflict resolved to `side`. Cleanly merged files and hunks are kept."""
    # A file added in a directory that the other side renamed has only one version, so it keeps the path that git chose.
    path_groups = [conflict.paths for conflict in merge.conflicts if not conflict.kind.startswith("directory rename")]
    entries = {path: repo.objects.get_entry(merge.side_trees[side], path) for paths in path_groups for path in paths}
    for path, stages in merge.stages.items():
        if OURS_STAGE in stages and THEIRS_STAGE in stages:
            entries[path] = _resolve_file(repo, stages, side)
    return repo.objects.edit_tree(merge.tree, entries)


def _resolve_file(repo: Repo, stages: dict[int, TreeEntry], side: MergeSide) -> TreeEntry:
    ours, theirs = stages[OURS_STAGE], stages[THEIRS_STAGE]
    selected, other = (ours, theirs) if side == "ours" else (theirs, ours)
    if BASE_STAGE not in stages or any(entry.mode not in (FILE_MODE, EXECUTABLE_MODE) for entry in stages.values()):
        return selected
    mode = other.mode if stages[BASE_STAGE].mode == selected.mode else selected.mode
    texts = [repo.objects.read_object(stages[stage].id) for stage in (OURS_STAGE, BASE_STAGE, THEIRS_STAGE)]
    if any(b"\0" in text or text.startswith(b"version https://git-lfs") for text in texts):
        return TreeEntry(mode, selected.id)
    with tempfile.TemporaryDirectory(prefix="cleveragents-") as directory:
        inputs = [Path(directory, str(number)) for number in range(3)]
        for path, text in zip(inputs, texts, strict=True):
            path.write_bytes(text)
        merged = repo.git.run_command("merge-file", "--stdout", f"--{side}", *map(str, inputs)).stdout
    return TreeEntry(mode, repo.objects.write_object(merged))


def has_new_markers(repo: Repo, path: str, tree: str, *side_trees: str) -> bool:
    """Return whether `path` has more conflict markers in `tree` than in each of `side_trees`."""

    def count_markers(tree: str) -> int:
        entry = repo.objects.get_entry(tree, path)
        if not entry or entry.mode not in (FILE_MODE, EXECUTABLE_MODE):
            return 0
        return len(CONFLICT_MARKER.findall(repo.objects.read_object(entry.id)))

    marker_count = count_markers(tree)
    return marker_count > 0 and marker_count > max(map(count_markers, side_trees))
