"""Call each Linux metadata syscall directly, and print its errno and its effect as JSON.

Tests copy this script into a sandbox. `modify PATH` addresses one file in every way that the kernel offers.
`edge-cases` creates files in the working directory and passes unusual or invalid arguments.
"""

import ctypes
import errno
import json
import os
import socket
import struct
import sys

SYSCALL_NUMBERS = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466, "file_setattr": 469}
if os.uname().machine == "x86_64":
    SYSCALL_NUMBERS |= {"chmod": 90, "fchmod": 91, "fchmodat": 268, "ioctl": 16}
    SYSCALL_NUMBERS |= {"chown": 92, "fchown": 93, "lchown": 94, "fchownat": 260}
    SYSCALL_NUMBERS |= {"utime": 132, "utimes": 235, "futimesat": 261, "utimensat": 280}
    SYSCALL_NUMBERS |= {"setxattr": 188, "lsetxattr": 189, "fsetxattr": 190}
    SYSCALL_NUMBERS |= {"removexattr": 197, "lremovexattr": 198, "fremovexattr": 199}
else:
    SYSCALL_NUMBERS |= {"fchmod": 52, "fchmodat": 53, "fchownat": 54, "fchown": 55, "utimensat": 88, "ioctl": 29}
    SYSCALL_NUMBERS |= {"setxattr": 5, "lsetxattr": 6, "fsetxattr": 7}
    SYSCALL_NUMBERS |= {"removexattr": 14, "lremovexattr": 15, "fremovexattr": 16}

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x1000
FS_IOC_GETFLAGS, FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR = 0x80086601, 0x40086602, 0x401C5820
FS_IOC_SETVERSION = 0x40087602
FS_IMMUTABLE_FL, FS_NODUMP_FL, FS_XFLAG_NODUMP = 0x10, 0x40, 0x80
UTIME_OMIT = (1 << 30) - 2
UNMAPPED_ADDRESS, CLOSED_FD = 8, 999
TIMES = struct.pack("4q", 1000, 5, 2000, 7)
OWNER = (os.getuid(), os.getgid())
XATTR = (b"user.added", b"value", 5, 0)
XATTR_VALUE = ctypes.create_string_buffer(b"value")
XATTR_ARGS = struct.pack("QII", ctypes.addressof(XATTR_VALUE), 5, 0)
FILE_ATTR = struct.pack("Q16x", FS_XFLAG_NODUMP)
# Version 2, then read and write permission for the owner, the group and others.
ACL = struct.pack("I", 2) + b"".join(struct.pack("HHi", tag, 6, -1) for tag in (0x01, 0x04, 0x20))

libc = ctypes.CDLL(None, use_errno=True)


def call_syscall(name, *arguments):
    """Return "ok", or the name of the errno."""
    values = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    return "ok" if libc.syscall(SYSCALL_NUMBERS[name], *values) == 0 else errno.errorcode[ctypes.get_errno()]


def get_inode_flags(path):
    flags = ctypes.c_int()
    with open(path) as file:
        libc.ioctl(file.fileno(), ctypes.c_ulong(FS_IOC_GETFLAGS), ctypes.byref(flags))
    return flags.value


def read_metadata(path):
    status = os.stat(path)
    xattrs = {name: os.getxattr(path, name).hex() for name in os.listxattr(path)}
    return [status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, xattrs, get_inode_flags(path)]


def reset_metadata(path):
    """Restore the initial metadata of `path`. Errors are ignored: outside the writable paths, all calls fail."""
    libc.chmod(path, 0o600)
    libc.removexattr(path, XATTR[0])
    libc.setxattr(path, b"user.initial", b"1", ctypes.c_size_t(1), 0)
    libc.utimensat(AT_FDCWD, path, struct.pack("4q", 1, 0, 1, 0), 0)
    with open(path) as file:
        call_syscall("ioctl", file.fileno(), FS_IOC_SETFLAGS, struct.pack("q", get_inode_flags(path) & ~FS_NODUMP_FL))


def list_path_calls(path, prefix=""):
    """List the calls without a dirfd. The `prefix` "l" selects those that do not follow a symlink."""
    yield f"{prefix}chown", path, *OWNER
    yield f"{prefix}setxattr", path, *XATTR
    yield f"{prefix}removexattr", path, b"user.initial"
    if not prefix:
        yield "chmod", path, 0o777
        yield "utime", path, struct.pack("2q", 1000, 2000)
        yield "utimes", path, TIMES
        yield "setxattr", path, b"system.posix_acl_access", ACL, len(ACL), 0


def list_dirfd_calls(dirfd, path, flags=0):
    yield "fchmodat2", dirfd, path, 0o777, flags
    yield "fchownat", dirfd, path, *OWNER, flags
    yield "utimensat", dirfd, path, TIMES, flags
    yield "setxattrat", dirfd, path, flags, XATTR[0], XATTR_ARGS, len(XATTR_ARGS)
    yield "removexattrat", dirfd, path, flags, b"user.initial"
    yield "file_setattr", dirfd, path, FILE_ATTR, len(FILE_ATTR), flags
    if not flags:
        yield "fchmodat", dirfd, path, 0o777
        yield "futimesat", dirfd, path, TIMES


def list_fd_calls(fd, inode_flags):
    yield "fchmod", fd, 0o777
    yield "fchown", fd, *OWNER
    yield "utimensat", fd, None, TIMES, 0
    yield "futimesat", fd, None, TIMES
    yield "fsetxattr", fd, *XATTR
    yield "fremovexattr", fd, b"user.initial"
    yield "ioctl", fd, FS_IOC_SETFLAGS, struct.pack("q", inode_flags | FS_NODUMP_FL)
    yield "ioctl", fd, FS_IOC_FSSETXATTR, struct.pack("I24x", FS_XFLAG_NODUMP)
    yield "ioctl", fd, FS_IOC_SETVERSION, struct.pack("q", 1)


def run_calls(calls_by_label, path):
    """Return the result of each call that this kernel has, and the metadata of `path` after it."""
    results = {}
    for label, calls in calls_by_label.items():
        for index, (name, *arguments) in enumerate(calls):
            # The supervisor emulates syscalls that an older kernel lacks, so results for those cannot be compared.
            if name in SYSCALL_NUMBERS and is_implemented(name):
                reset_metadata(path)
                results[f"{label} {index} {name}"] = [call_syscall(name, *arguments), read_metadata(path)]
    return results


def is_implemented(name):
    first_releases = {"fchmodat2": (6, 6), "setxattrat": (6, 13), "removexattrat": (6, 13), "file_setattr": (6, 17)}
    release = tuple(int(part) for part in os.uname().release.split("-")[0].split(".")[:2])
    return release >= first_releases.get(name, ())


def modify_file(path):
    directory, name = os.path.split(path)
    fd, path_fd, dirfd = os.open(path, os.O_RDONLY), os.open(path, os.O_PATH), os.open(directory, os.O_PATH)
    os.symlink(path, b"file-link")
    os.symlink(directory, b"directory-link")
    calls = {
        "absolute": list_path_calls(path),
        "relative": list_path_calls(os.path.relpath(path)),
        "no follow": list_path_calls(path, "l"),
        "symlink": list_path_calls(b"file-link"),
        "directory symlink": list_path_calls(b"directory-link/" + name, "l"),
        "/proc/self/fd": list_path_calls(b"/proc/self/fd/%d" % path_fd),
        "/proc/thread-self/fd": list_path_calls(b"/proc/thread-self/fd/%d/%s" % (dirfd, name)),
        "/proc/PID/root": list_path_calls(b"/proc/%d/root%s" % (os.getpid(), path)),
        "/dev/fd": list_path_calls(b"/dev/fd/%d" % fd),
        "dirfd": list_dirfd_calls(dirfd, name),
        "dirfd, no follow": list_dirfd_calls(dirfd, name, AT_SYMLINK_NOFOLLOW),
        "AT_FDCWD": list_dirfd_calls(AT_FDCWD, b"file-link"),
        "AT_EMPTY_PATH": list_dirfd_calls(fd, b"", AT_EMPTY_PATH),
        "read-only fd": list_fd_calls(fd, get_inode_flags(path)),
    }
    return run_calls(calls, path)


def run_edge_cases():
    path = b"file"
    fd = os.open(path, os.O_RDWR | os.O_CREAT)
    path_fd, inode_flags = os.open(path, os.O_PATH), get_inode_flags(path)
    unlinked_fd = os.open("unlinked", os.O_RDWR | os.O_CREAT)
    os.link("unlinked", "second-name")
    os.unlink("unlinked")
    os.mkdir("unsearchable", 0)
    os.mkfifo("fifo")
    symlinks = {"loop": "loop", "dangling": "missing", "link": "file", "outside": "/usr", "parent": "."}
    for name, target in symlinks.items():
        os.symlink(target, name)
    sockets = socket.socketpair()
    paths = (
        *(b"", b"missing", b"file/", b"file/child", b"link/", b"loop", b"dangling", b"fifo", b"unsearchable/child"),
        *(b"parent//parent/./file", b"x" * 256, b"x/" * 2048, b"/proc/self/fd/%d" % CLOSED_FD, None, UNMAPPED_ADDRESS),
    )
    fds = {
        "closed fd": CLOSED_FD,
        "negative fd": -1,
        "O_PATH fd": path_fd,
        "unlinked fd": unlinked_fd,
        "O_TMPFILE fd": os.open(".", os.O_RDWR | os.O_TMPFILE),
        "memfd": libc.memfd_create(b"memfd", 0),
        "pipe": os.pipe()[0],
        "socket": sockets[0].fileno(),
    }
    calls = {f"path {index}": list_path_calls(value) for index, value in enumerate(paths)}
    calls |= {label: list_fd_calls(value, inode_flags) for label, value in fds.items()}
    calls |= {f"{name} symlink": list_path_calls(name.encode(), "l") for name in symlinks}
    calls |= {
        "symlink with flags": list_dirfd_calls(AT_FDCWD, b"link", AT_SYMLINK_NOFOLLOW),
        "closed dirfd": list_dirfd_calls(CLOSED_FD, path),
        "closed dirfd, absolute path": list_dirfd_calls(CLOSED_FD, os.path.abspath(path)),
        "file as dirfd": list_dirfd_calls(fd, path),
        "unknown flags": list_dirfd_calls(AT_FDCWD, path, 1),
        "empty O_PATH": [("fchownat", path_fd, b"", *OWNER, AT_EMPTY_PATH)],
        "null path": list_dirfd_calls(fd, None, AT_EMPTY_PATH),
        "trailing slash": [("fchmodat", AT_FDCWD, b"parent/unsearchable/", mode) for mode in (0, 0o700)],
        "invalid value": [
            ("fchown", fd, -1, -1),
            ("utimensat", AT_FDCWD, path, struct.pack("4q", 0, 10**9, 0, 0), 0),
            ("utimensat", AT_FDCWD, path, struct.pack("4q", 0, UTIME_OMIT, 0, UTIME_OMIT), 0),
            ("utimensat", AT_FDCWD, path, UNMAPPED_ADDRESS, 0),
            ("utimes", path, struct.pack("4q", 0, 10**6, 0, 0)),
            ("setxattr", path, b"", b"", 0, 0),
            ("setxattr", path, b"user." + b"x" * 251, b"", 0, 0),
            ("setxattr", path, b"user.empty", None, 0, 0),
            ("setxattr", path, b"user.large", b"", 1 << 40, 0),
            ("setxattr", path, b"user.initial", b"", 0, os.XATTR_CREATE),
            ("setxattrat", AT_FDCWD, path, 0, XATTR[0], XATTR_ARGS, 8),
            ("setxattrat", AT_FDCWD, path, 0, XATTR[0], XATTR_ARGS + b"x", 17),
            ("removexattr", path, b"user.missing"),
            ("file_setattr", AT_FDCWD, path, FILE_ATTR, 1 << 40, 0),
        ],
        "needs a capability": [
            ("fchown", fd, os.getuid() + 1, -1),
            ("fsetxattr", fd, b"trusted.name", b"", 0, 0),
            ("ioctl", fd, FS_IOC_SETFLAGS, struct.pack("q", inode_flags | FS_IMMUTABLE_FL)),
        ],
    }
    return run_calls(calls, path)


if __name__ == "__main__":
    libc.capset(ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))  # As in a sandbox.
    results = modify_file(os.path.abspath(os.fsencode(sys.argv[2]))) if sys.argv[1] == "modify" else run_edge_cases()
    with open("results.json", "w") as results_file:
        json.dump(results, results_file)
