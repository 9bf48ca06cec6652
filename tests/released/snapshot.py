"""Convert between a live installation and the files in `data/`. This module imports nothing from the product.

| In `data/`            | Content                                                                              |
|-----------------------|--------------------------------------------------------------------------------------|
| `objects.pack`        | Every git object, including unreachable ones that an index or a journal references   |
| `git/`                | The git directory: refs, config, journals and the worktree's merge state             |
| `cache.tar.xz`        | `.git/cleveragents/cache/`, which is derived data                                    |
| `remote-refs`         | The refs of the bare remote                                                          |
| `checkout/`           | The uncommitted files of the user's checkout                                         |
| `worktree/`           | The unstaged files of the conflicted plan's worktree                                 |
| `worktree-index`      | That worktree's index, as `git ls-files --stage` prints it                           |
| `user/`, `trusted`    | `~/.cleveragents/` and the trust record                                              |
| `session-export.json` | The output of `session export`                                                       |
| `expected.json`       | The output of the read-only commands                                                 |

Pool slots are omitted: they are temporary, and their indexes are valid only on the original file system.
"""

import hashlib
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

DATA_DIRECTORY = Path(__file__).parent / "data"
# Plans record absolute paths, including those of built-in definitions, so the generator copies the source here too.
GENERATION_ROOT = Path("/tmp/fixture")
STATE_DIRECTORY = ".local/state/cleveragents"


def run_git(cwd, *args, input=b""):
    return subprocess.run(["git", *args], cwd=cwd, input=input, stdout=subprocess.PIPE, check=True).stdout


def get_state_directory(home, repository):
    """Return the directory in which commit 5edf89e stores the worktrees and the trust record of `repository`."""
    digest = hashlib.sha256(bytes(repository / ".git")).hexdigest()[:10]
    return home / STATE_DIRECTORY / "repos" / f"{repository.name}-{digest}"


def list_refs(repository):
    return run_git(repository, "for-each-ref", "--format=%(objectname) %(refname)")


def copy_uncommitted_files(checkout, destination):
    for name in set(run_git(checkout, "ls-files", "--modified", "--others").decode().splitlines()):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(checkout / name, destination / name)


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def save_snapshot(root, expected):
    """Replace `DATA_DIRECTORY` with the installation in `root` and the command outputs in `expected`."""
    data, repository = DATA_DIRECTORY, root / "repo"
    state_directory = get_state_directory(root / "home", repository)
    (worktree,) = (state_directory / "worktrees").iterdir()
    shutil.rmtree(data, ignore_errors=True)

    # `restore_snapshot` recreates what it needs of these from the other files.
    omitted = ("objects", "refs", "index", "gitdir", "cache", "hooks", "info", "logs", "branches", "description")
    ignore = shutil.ignore_patterns(*omitted, "COMMIT_EDITMSG", "*lock")
    shutil.copytree(repository / ".git", data / "git", ignore=ignore)
    (data / "git/packed-refs").write_bytes(list_refs(repository))
    (data / "remote-refs").write_bytes(list_refs(root / "remote.git"))
    object_ids = run_git(repository, "cat-file", "--batch-all-objects", "--batch-check=%(objectname)")
    pack = run_git(repository, "pack-objects", "--quiet", "--stdout", "--window=250", input=object_ids)
    (data / "objects.pack").write_bytes(pack)
    with tarfile.open(data / "cache.tar.xz", "w:xz") as archive:
        archive.add(repository / ".git/cleveragents/cache", "cache", filter=clear_owner)

    copy_uncommitted_files(repository, data / "checkout")
    copy_uncommitted_files(worktree, data / "worktree")
    (data / "worktree-index").write_bytes(run_git(worktree, "ls-files", "--stage"))
    shutil.copytree(root / "home/.cleveragents", data / "user")
    shutil.copy(state_directory / "trusted", data)
    shutil.copy(root / "session-export.json", data)
    (data / "expected.json").write_text(format_json(expected, depth=3) + "\n")


def format_json(value, depth, indent=""):
    """Return JSON with one line for each key in the first `depth` levels of objects."""
    if not depth or not isinstance(value, dict):
        return json.dumps(value, separators=(",", ":"))
    rows = (f"{indent} {json.dumps(key)}: {format_json(item, depth - 1, indent + ' ')}" for key, item in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


def restore_snapshot(root, home):
    """Create `root/repo`, `root/remote.git` and the user's files in `home`. Return the repository's path."""
    data, repository = DATA_DIRECTORY, root.resolve() / "repo"
    git_directory = repository / ".git"
    run_git(root, "init", "--quiet", repository)
    run_git(root, "init", "--quiet", "--bare", "remote.git")
    for destination in (repository, root / "remote.git"):
        run_git(destination, "index-pack", "--stdin", input=(data / "objects.pack").read_bytes())
    shutil.copy(data / "remote-refs", root / "remote.git/packed-refs")
    shutil.copytree(data / "git", git_directory, dirs_exist_ok=True)
    for journal in git_directory.glob("cleveragents/*/*/journal.jsonl"):
        journal.chmod(0o600)
    with tarfile.open(data / "cache.tar.xz") as archive:
        archive.extractall(git_directory / "cleveragents", filter="data")

    state_directory = get_state_directory(home, repository)
    (registration,) = (git_directory / "worktrees").iterdir()
    worktree = state_directory / "worktrees" / registration.name
    worktree.mkdir(parents=True)
    (worktree / ".git").write_text(f"gitdir: {registration}\n")
    (registration / "gitdir").write_text(f"{worktree}/.git\n")
    run_git(worktree, "update-index", "--index-info", input=(data / "worktree-index").read_bytes())
    run_git(worktree, "checkout-index", "--all", "--index")
    shutil.copytree(data / "worktree", worktree, dirs_exist_ok=True)

    run_git(repository, "read-tree", "--reset", "-u", "HEAD")
    shutil.copytree(data / "checkout", repository, dirs_exist_ok=True)
    shutil.copytree(data / "user", home / ".cleveragents")
    shutil.copy(data / "trusted", state_directory)
    (state_directory / "owner").write_text(str(git_directory))
    return repository
