"""Find the large blobs that a range of commits adds to history but not to its final tree."""

from collections.abc import Iterable

from cleveragents.git.repo import Repo
from cleveragents.git.snapshot import get_file_entry

MAX_TRANSIENT_BYTES = 2**20
MAX_EARLIER_VERSION_BYTES = 10 * 2**20


def find_transient_large_blobs(
    repo: Repo, head: str, excluded_commits: Iterable[str], final_tree: str
) -> dict[str, int]:
    """Return the path and size of each blob that `head` adds to history and `final_tree` lacks, largest first.

    The result is empty if they total less than `MAX_TRANSIENT_BYTES`. An earlier version of a file that `final_tree`
    has at a similar size is not counted, since git stores it as a small delta.
    """
    revisions = "".join(f"^{name}\n" for name in (*excluded_commits, final_tree)) + f"{head}\n"
    listing = repo.git.run_command("rev-list", "--objects", "--stdin", input=revisions.encode()).stdout
    rows = repo.git("cat-file", "--batch-check=%(objecttype) %(objectsize) %(rest)", input=listing)
    fields = (row.split(" ", 2) for row in rows.split("\n") if row)
    blobs = [(int(size), path) for kind, size, path in fields if kind == "blob"]
    if sum(size for size, _ in blobs) < MAX_TRANSIENT_BYTES:
        return {}
    final_sizes = _read_sizes(repo, final_tree, {path for _, path in blobs})
    max_sizes = {path: min(2 * size, MAX_EARLIER_VERSION_BYTES) for path, size in final_sizes.items()}
    discarded = [(size, path) for size, path in blobs if size > max_sizes.get(path, 0)]
    if sum(size for size, _ in discarded) < MAX_TRANSIENT_BYTES:
        return {}
    sizes: dict[str, int] = {}
    for size, path in sorted(discarded, reverse=True):
        sizes.setdefault(path, size)
    return sizes


def _read_sizes(repo: Repo, tree: str, paths: set[str]) -> dict[str, int]:
    blob_ids = {path: entry.id for path in paths if (entry := get_file_entry(repo.objects, tree, path))}
    request = "".join(f"{blob_id}\n" for blob_id in blob_ids.values()).encode()
    sizes = repo.git("cat-file", "--batch-check=%(objectsize)", input=request).splitlines()
    return {path: int(size) for path, size in zip(blob_ids, sizes, strict=True) if size.isdecimal()}
