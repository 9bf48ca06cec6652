"""The syscalls that change file metadata, none of which Landlock restricts: their numbers, targets and operations."""

import ctypes
import errno
import os
import stat
import struct
lazy from collections.abc import Callable

from cleveragents.sandbox.backends import seccomp
from cleveragents.sandbox.backends.caller import AT_FDCWD, PATH_MAX, CallingThread, build_os_error
from cleveragents.sandbox.backends.seccomp import check_result, libc

AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = 0x100, 0x1000
MAX_XATTR_NAME_BYTES, MAX_XATTR_VALUE_BYTES, XATTR_ARGS_BYTES = 256, 65536, 16
SYS_FILE_SETATTR = 469

# The size of the argument that the kernel reads for each ioctl request. All accept a read-only fd.
IOCTL_ARGUMENT_BYTES = {
    0x40086602: 4,  # FS_IOC_SETFLAGS
    0x401C5820: 28,  # FS_IOC_FSSETXATTR
    0x40087602: 4,  # FS_IOC_SETVERSION
    0x40086604: 4,  # EXT4_IOC_SETVERSION
    0x40047211: 4,  # FAT_IOCTL_SET_ATTRIBUTES
    0x4008941A: 8,  # BTRFS_IOC_SUBVOL_SETFLAGS
}
# FS_IOC_ENABLE_VERITY and FS_IOC_SET_ENCRYPTION_POLICY are irreversible, and fail as if the filesystem lacked them.
UNSUPPORTED_IOCTLS = (0x40806685, 0x800C6613)

# Applies a change to the file at the given path, following symlinks.
type Operation = Callable[[bytes], object]


def build_filter_rules() -> list[bytes]:
    """Return the seccomp rules that send each metadata syscall to the supervisor."""
    rules = seccomp.build_listener_rule()
    for number, name in SYSCALL_NAMES.items():
        if name == "ioctl":
            actions = dict.fromkeys(IOCTL_ARGUMENT_BYTES, seccomp.NOTIFY)
            actions |= dict.fromkeys(UNSUPPORTED_IOCTLS, seccomp.FAIL | errno.EOPNOTSUPP)
            rules += seccomp.build_ioctl_rule(number, actions)
        else:
            rules += seccomp.build_syscall_rule(number, seccomp.NOTIFY)
    return rules


class MetadataRequest:
    """One decoded syscall. All of its input is copied or pinned, so the caller cannot change it after the check."""

    def __init__(self, caller: CallingThread, syscall_number: int, registers: list[int]) -> None:
        name = SYSCALL_NAMES[syscall_number]
        _, _, read_operation, parameters = SYSCALLS[name]
        arguments = list(zip(parameters.split(), registers, strict=False))
        values = [value for parameter, value in arguments if parameter == "value"]
        self.operation = read_operation(caller, *values)
        self.target_fd = _open_target(caller, name, dict(arguments))
        self.sets_current_time = read_operation in (_read_utimbuf, _read_timeval, _read_timespec) and values == [0]


def _to_int32(register: int) -> int:
    return ctypes.c_int(register).value


def _open_target(caller: CallingThread, syscall_name: str, arguments: dict[str, int]) -> int:
    if "fd" in arguments:
        return caller.open_fd(_to_int32(arguments["fd"]))
    dirfd, flags = _to_int32(arguments.get("dirfd", AT_FDCWD)), _to_int32(arguments.get("flags", 0))
    address = arguments["link" if "link" in arguments else "path"]
    if flags & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH):
        raise build_os_error(errno.EINVAL)
    if not address and syscall_name in ("utimensat", "futimesat") and dirfd != AT_FDCWD:
        if flags:
            raise build_os_error(errno.EINVAL)
        return caller.open_fd(dirfd)
    if not address and flags & AT_EMPTY_PATH and syscall_name in ("setxattrat", "removexattrat", "file_setattr"):
        return caller.open_dirfd(dirfd)
    path = caller.read_string(address, PATH_MAX, errno.ENAMETOOLONG)
    if not path and flags & AT_EMPTY_PATH:
        return caller.open_dirfd(dirfd)
    return caller.open_path(dirfd, path, follow_symlink="link" not in arguments and not flags & AT_SYMLINK_NOFOLLOW)


def _read_mode(caller: CallingThread, mode: int) -> Operation:
    return lambda path: os.chmod(path, mode & 0o7777)


def _read_owner(caller: CallingThread, user_id: int, group_id: int) -> Operation:
    return lambda path: check_result(libc.chown(path, _to_int32(user_id), _to_int32(group_id)))


def _build_times_operation(timespecs: bytes | None) -> Operation:
    return lambda path: check_result(libc.utimensat(AT_FDCWD, path, timespecs, 0))


def _read_timespec(caller: CallingThread, address: int) -> Operation:
    return _build_times_operation(caller.read_bytes(address, 32) if address else None)


def _read_timeval(caller: CallingThread, address: int) -> Operation:
    if not address:
        return _build_times_operation(None)
    atime, atime_us, mtime, mtime_us = struct.unpack("4q", caller.read_bytes(address, 32))
    if not (0 <= atime_us < 1_000_000 and 0 <= mtime_us < 1_000_000):
        raise build_os_error(errno.EINVAL)
    return _build_times_operation(struct.pack("4q", atime, atime_us * 1000, mtime, mtime_us * 1000))


def _read_utimbuf(caller: CallingThread, address: int) -> Operation:
    if not address:
        return _build_times_operation(None)
    atime, mtime = struct.unpack("2q", caller.read_bytes(address, 16))
    return _build_times_operation(struct.pack("4q", atime, 0, mtime, 0))


def _read_setxattr(caller: CallingThread, name_address: int, value_address: int, size: int, flags: int) -> Operation:
    name = caller.read_string(name_address, MAX_XATTR_NAME_BYTES, errno.ERANGE)
    if size > MAX_XATTR_VALUE_BYTES:
        raise build_os_error(errno.E2BIG)
    value = caller.read_bytes(value_address, size)
    return lambda path: os.setxattr(path, name, value, _to_int32(flags))


def _read_extensible_struct(caller: CallingThread, address: int, size: int) -> bytes:
    if size > os.sysconf("SC_PAGE_SIZE"):
        raise build_os_error(errno.E2BIG)
    return caller.read_bytes(address, size)


def _read_xattr_args(caller: CallingThread, name_address: int, address: int, size: int) -> Operation:
    if size < XATTR_ARGS_BYTES:
        raise build_os_error(errno.EINVAL)
    xattr_args = _read_extensible_struct(caller, address, size)
    if any(xattr_args[XATTR_ARGS_BYTES:]):
        raise build_os_error(errno.E2BIG)
    return _read_setxattr(caller, name_address, *struct.unpack_from("QII", xattr_args))


def _read_removexattr(caller: CallingThread, name_address: int) -> Operation:
    name = caller.read_string(name_address, MAX_XATTR_NAME_BYTES, errno.ERANGE)
    return lambda path: os.removexattr(path, name)


def _read_file_attr(caller: CallingThread, address: int, size: int) -> Operation:
    file_attr, c_size = _read_extensible_struct(caller, address, size), ctypes.c_size_t(size)
    return lambda path: check_result(libc.syscall(SYS_FILE_SETATTR, AT_FDCWD, path, file_attr, c_size, 0))


def _read_ioctl(caller: CallingThread, request: int, address: int) -> Operation:
    request &= 0xFFFFFFFF
    # Padded, because FUSE copies the size encoded in `request`, which can be larger.
    argument = caller.read_bytes(address, IOCTL_ARGUMENT_BYTES[request]).ljust(32, b"\0")

    def call_ioctl(path: bytes) -> None:
        if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            raise build_os_error(errno.ENOTTY)
        # An ioctl needs an open file, and pidfd_getfd, which would copy the caller's, is blocked in most containers.
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except PermissionError:
            fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            check_result(libc.ioctl(fd, ctypes.c_ulong(request), argument))
        finally:
            os.close(fd)

    return call_ioctl


# For each syscall: its number on x86_64, its number on aarch64 and riscv64, its reader, and its parameters.
# "link" is a path whose last symlink is not followed. The reader receives the "value" parameters.
SYSCALLS: dict[str, tuple[int, int | None, Callable[..., Operation], str]] = {
    "chmod": (90, None, _read_mode, "path value"),
    "fchmod": (91, 52, _read_mode, "fd value"),
    "fchmodat": (268, 53, _read_mode, "dirfd path value"),
    "fchmodat2": (452, 452, _read_mode, "dirfd path value flags"),
    "chown": (92, None, _read_owner, "path value value"),
    "lchown": (94, None, _read_owner, "link value value"),
    "fchown": (93, 55, _read_owner, "fd value value"),
    "fchownat": (260, 54, _read_owner, "dirfd path value value flags"),
    "utime": (132, None, _read_utimbuf, "path value"),
    "utimes": (235, None, _read_timeval, "path value"),
    "futimesat": (261, None, _read_timeval, "dirfd path value"),
    "utimensat": (280, 88, _read_timespec, "dirfd path value flags"),
    "setxattr": (188, 5, _read_setxattr, "path value value value value"),
    "lsetxattr": (189, 6, _read_setxattr, "link value value value value"),
    "fsetxattr": (190, 7, _read_setxattr, "fd value value value value"),
    "setxattrat": (463, 463, _read_xattr_args, "dirfd path flags value value value"),
    "removexattr": (197, 14, _read_removexattr, "path value"),
    "lremovexattr": (198, 15, _read_removexattr, "link value"),
    "fremovexattr": (199, 16, _read_removexattr, "fd value"),
    "removexattrat": (466, 466, _read_removexattr, "dirfd path flags value"),
    "file_setattr": (SYS_FILE_SETATTR, SYS_FILE_SETATTR, _read_file_attr, "dirfd path value value flags"),
    "ioctl": (16, 29, _read_ioctl, "fd value value"),
}
SYSCALL_NAMES = {
    number: name
    for name, (x86_number, generic_number, _, _) in SYSCALLS.items()
    if (number := x86_number if os.uname().machine == "x86_64" else generic_number) is not None
}
