"""The Landlock backend: a process restricts its own file access without namespaces, so it works in most containers."""

import ctypes
import os
import stat
import struct

from cleveragents.sandbox.backends.seccomp import PR_SET_NO_NEW_PRIVS, call_prctl, check_result, libc

# The rights that are denied by default, the scopes, and the rights granted below each path.
Ruleset = tuple[int, int, list[tuple[str, int]]]

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
CREATE_RULESET_VERSION = PATH_BENEATH = 1
CAPABILITY_VERSION_3 = 0x20080522

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
REMOVE_FILE, MAKE_CHAR, MAKE_REG, MAKE_BLOCK = 1 << 5, 1 << 6, 1 << 8, 1 << 11
TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = 1 << 14, 1 << 15, 1 << 16
READ = EXECUTE | READ_FILE | READ_DIR
FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX
SCOPE_ABSTRACT_SOCKETS, SCOPE_SIGNALS = 1, 2

# The ABI version that introduced each feature. Before the first, a file outside the sandbox could be truncated.
MIN_TRUNCATE_ABI, MIN_IOCTL_ABI, MIN_SCOPES_ABI, MIN_UNIX_SOCKET_ABI = 3, 5, 6, 9
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
SHARED_MEMORY = "/dev/shm"


def get_abi_version() -> int:
    """Return the kernel's Landlock ABI version, or 0 if Landlock is unavailable."""
    return max(0, int(libc.syscall(CREATE_RULESET, None, ctypes.c_size_t(0), CREATE_RULESET_VERSION)))


def build_file_rules(readable: list[str], writable: list[str], abi: int) -> Ruleset:
    handled = (TRUNCATE << 1) - 1
    handled |= (IOCTL_DEV if abi >= MIN_IOCTL_ABI else 0) | (RESOLVE_UNIX if abi >= MIN_UNIX_SOCKET_ABI else 0)
    # Landlock itself denies access to other processes' environ, memory and open files under /proc.
    grants = [(path, READ) for path in (*readable, "/proc")]
    grants += [(path, handled & ~(MAKE_CHAR | MAKE_BLOCK)) for path in writable]
    grants += [(path, handled & FILE_RIGHTS) for path in DEVICES]
    # POSIX semaphores, which Python's multiprocessing uses, are stored here. The directory cannot be listed.
    grants.append((SHARED_MEMORY, READ_FILE | WRITE_FILE | TRUNCATE | MAKE_REG | REMOVE_FILE))
    return handled, SCOPE_ABSTRACT_SOCKETS | SCOPE_SIGNALS if abi >= MIN_SCOPES_ABI else 0, grants


def build_abstract_socket_rules() -> Ruleset | None:
    """Return rules that block only the abstract sockets of the host's network namespace. Mounts stay allowed."""
    return (0, SCOPE_ABSTRACT_SOCKETS, []) if get_abi_version() >= MIN_SCOPES_ABI else None


def enforce_rules(rules: Ruleset) -> None:
    handled, scopes, grants = rules
    attributes = struct.pack("QQQ", handled, 0, scopes)
    ruleset_fd = check_result(libc.syscall(CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0))
    for path, rights in grants:
        try:
            path_fd = os.open(path, os.O_PATH)
        except OSError:
            continue
        if not stat.S_ISDIR(os.fstat(path_fd).st_mode):
            rights &= FILE_RIGHTS
        check_result(libc.syscall(ADD_RULE, ruleset_fd, PATH_BENEATH, struct.pack("=Qi", rights, path_fd), 0))
        os.close(path_fd)
    call_prctl(PR_SET_NO_NEW_PRIVS, 1)
    check_result(libc.syscall(RESTRICT_SELF, ruleset_fd, 0))
    if handled:  # Root's capabilities can bypass file rules.
        drop_capabilities()


def drop_capabilities() -> None:
    """Clear the capabilities of the calling thread. Other threads keep theirs."""
    check_result(libc.capset(ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0)), bytes(24)))
