"""Pair the source and destination of a file move, so that a deletion is never committed without its addition."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from cleveragents.git.objects import SUBMODULE_MODE, ObjectStore, TreeEntry
from cleveragents.git.process import Git
from cleveragents.git.snapshot import DEPENDENCY_DIRECTORIES, PathSelection, find_deleted_files, hash_content, is_file

MAX_GROWTH_BYTES = 2**16  # an edited and moved file is at most twice its old size plus this
CLOCK_TOLERANCE_SECONDS = 0.02  # file times come from a coarser clock than `time.time`


def pair_by_content(
    objects: ObjectStore, root: Path, deleted: Mapping[str, TreeEntry], candidates: Iterable[str]
) -> Iterator[tuple[str, str]]:
    """Yield each of the `deleted` paths with each of `candidates` that has its content, unless that is empty."""
    paths_by_id = defaultdict(list)
    for path, entry in deleted.items():
        if entry.mode != SUBMODULE_MODE:
            paths_by_id[entry.id].append(path)
    sizes = {len(objects.read_object(blob_id)) for blob_id in paths_by_id} - {0}
    for candidate in candidates if sizes else ():
        if is_file(root, candidate) and (root / candidate).lstat().st_size in sizes:
            yield from ((path, candidate) for path in paths_by_id.get(hash_content(root, candidate), ()))


def pair_moves(
    objects: ObjectStore, tree: str, root: Path, paths: Iterable[str], candidates: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Yield each deleted file among `paths` with each of `candidates` that has its content or its name."""
    if not (deleted := find_deleted_files(objects, tree, root, paths)):
        return
    yield from pair_by_content(objects, root, deleted, candidates)
    path_by_name = {os.path.basename(path): path for path in deleted}
    for candidate in candidates:
        source = path_by_name.get(os.path.basename(candidate))
        if source and is_file(root, candidate) and not _is_dependency(candidate):
            yield source, candidate


def _find_similar_files(
    objects: ObjectStore, root: Path, deleted: Iterable[TreeEntry], candidates: Iterable[str]
) -> Iterator[str]:
    """Yield each of `candidates` that has at least half of the distinct lines of one of the `deleted` files."""
    contents = [objects.read_object(entry.id) for entry in deleted if entry.mode != SUBMODULE_MODE]
    line_sets = [lines for content in contents if (lines := _split_lines(content))]
    indexes_by_line = defaultdict(list)
    for index, lines in enumerate(line_sets):
        for line in lines:
            indexes_by_line[line].append(index)
    max_size = 2 * max(map(len, contents), default=0) + MAX_GROWTH_BYTES
    for candidate in candidates:
        if _is_dependency(candidate) or not (root / candidate).is_file(follow_symlinks=False):
            continue
        if (root / candidate).stat().st_size <= max_size:
            lines = _split_lines((root / candidate).read_bytes())
            counts = Counter(index for line in lines for index in indexes_by_line.get(line, ()))
            if any(2 * count >= len(line_sets[index]) for index, count in counts.items()):
                yield candidate


def _split_lines(content: bytes) -> set[bytes]:
    return {line.strip() for line in content.splitlines()} - {b""}


def find_incomplete_moves(
    objects: ObjectStore, tree: str, root: Path, selection: PathSelection, reported_paths: Collection[str] = ()
) -> dict[str, str]:
    """Return the paths to undo, with the reason, if a step deletes files whose content may be in an omitted file.

    An oversized addition counts whatever its name, unless it is in `reported_paths` from an earlier step.
    """
    deleted = find_deleted_files(objects, tree, root, selection.included)
    complete_moves = list(pair_by_content(objects, root, deleted, selection.included))
    if not (unpaired_paths := deleted.keys() - {source for source, _ in complete_moves}):
        return {}
    reasons = {file: reason for path, reason in selection.omitted.items() for file in _list_files(root, path)}
    stems = {os.path.splitext(path)[0] for path in unpaired_paths}
    destinations = [
        *(path for _, path in pair_moves(objects, tree, root, unpaired_paths, reasons)),
        *(path for path in reasons if os.path.splitext(path)[0] in stems),
        *_find_similar_files(objects, root, (deleted[path] for path in unpaired_paths), reasons),
    ]
    if not (causes := destinations or [path for path in selection.oversized if path not in reported_paths]):
        return {}
    cause = (reasons | selection.omitted)[causes[0]]
    reason = f"it is half of a move to {causes[0]}, which cannot be committed ({cause})."
    reason += " To delete a file, use a separate call"
    destinations += [path for _, path in pair_moves(objects, tree, root, deleted, selection.included)]
    return dict.fromkeys([*deleted, *(path for path in destinations if not _is_dependency(path))], reason)


def list_ignored_since(git: Git, objects: ObjectStore, tree: str, start_time: float) -> dict[str, str]:
    """Return the ignored files that were written or moved after `start_time`, each with the reason for omitting it."""
    is_recent_by_path = {"": False}

    def is_recent(path: str) -> bool:
        """Check untracked parent directories too, since moving a directory changes only its own ctime."""
        if path not in is_recent_by_path:
            is_recent_by_path[path] = not objects.get_entry(tree, path) and (
                os.lstat(f"{git.cwd}/{path}").st_ctime >= start_time - CLOCK_TOLERANCE_SECONDS
                or is_recent(os.path.dirname(path))
            )
        return is_recent_by_path[path]

    paths = git.read_fields("ls-files", "-z", "--others", "--ignored", "--exclude-standard")
    return {path: "ignored by git" for path in paths if is_recent(path.removesuffix("/"))}


def _list_files(root: Path, path: str) -> Iterator[str]:
    if not path.endswith("/"):
        yield path
        return
    for directory, subdirectories, names in os.walk(root / path):
        subdirectories[:] = [name for name in subdirectories if name != ".git"]
        yield from (os.path.relpath(f"{directory}/{name}", root) for name in names)


def _is_dependency(path: str) -> bool:
    return not DEPENDENCY_DIRECTORIES.isdisjoint(PurePosixPath(path).parts)
