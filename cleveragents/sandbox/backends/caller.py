"""Read the memory and resolve the paths of a thread that is blocked in a supervised syscall."""

import ctypes
import errno
import os
import stat
import struct

from cleveragents.sandbox.backends.seccomp import libc

AT_FDCWD = -100
PATH_MAX = 4096
MAX_SYMLINKS = 40
SYS_OPENAT2, RESOLVE_NO_SYMLINKS = 437, 0x04


def build_os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def get_fd_path(fd: int) -> bytes:
    """Return a path that resolves to the file of `fd` itself, even if that file is a symlink or is renamed."""
    return b"/proc/self/fd/%d" % fd


def read_proc_field(path: str, name: bytes) -> bytes:
    """Return the value of the line `name:` near the start of the /proc file `path`."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 1024).partition(b"\n%s:" % name)[2].partition(b"\n")[0]
    finally:
        os.close(fd)


def is_descendant(pid: int) -> bool:
    """Return whether `pid` belongs to the command. The reaper is a subreaper, so this includes orphans."""
    while pid:
        pid = int(read_proc_field(f"/proc/{pid}/status", b"PPid"))
        if pid == os.getpid():
            return True
    return False


class CallingThread:
    """The calling thread. Each method raises the OSError that the syscall would; `close` closes the returned fds."""

    def __init__(self, thread_id: int) -> None:
        self._thread_id = thread_id
        self._fds: list[int] = []
        self._memory_fd: int | None = None

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def read_bytes(self, address: int, size: int) -> bytes:
        data = self._read_memory(address, size) if size else b""
        if len(data) < size:
            raise build_os_error(errno.EFAULT)
        return data

    def read_string(self, address: int, max_size: int, overflow_errno: int) -> bytes:
        """Read a C string of at most `max_size` bytes, including its terminator."""
        data = self._read_memory(address, max_size)
        if (length := data.find(0)) < 0:
            raise build_os_error(overflow_errno if len(data) == max_size else errno.EFAULT)
        return data[:length]

    def open_dirfd(self, dirfd: int) -> int:
        """Return an O_PATH fd for the caller's `dirfd`, which may be AT_FDCWD."""
        try:
            return self._open_path_fd(f"/proc/{self._thread_id}/" + ("cwd" if dirfd == AT_FDCWD else f"fd/{dirfd}"))
        except FileNotFoundError:
            raise build_os_error(errno.EBADF) from None

    def open_fd(self, fd: int) -> int:
        """Return an O_PATH fd for the caller's `fd`, which must not be an O_PATH fd itself."""
        try:
            flags = int(read_proc_field(f"/proc/{self._thread_id}/fdinfo/{fd}", b"flags"), 8)
        except FileNotFoundError:
            raise build_os_error(errno.EBADF) from None
        if flags & os.O_PATH:
            raise build_os_error(errno.EBADF)
        return self.open_dirfd(fd)

    def open_path(self, dirfd: int, path: bytes, *, follow_symlink: bool) -> int:
        """Return an O_PATH fd for the file that `path` names in the caller, relative to its `dirfd`."""
        if not path:
            raise build_os_error(errno.ENOENT)
        start_fd = self._open_root() if path.startswith(b"/") else self.open_dirfd(dirfd)
        flags = os.O_PATH | os.O_CLOEXEC | (0 if follow_symlink else os.O_NOFOLLOW)
        how = struct.pack("QQQ", flags, 0, RESOLVE_NO_SYMLINKS)  # struct open_how
        fd: int = libc.syscall(SYS_OPENAT2, start_fd, path.lstrip(b"/") or b".", how, ctypes.c_size_t(len(how)))
        if fd < 0:  # The path contains a symlink, or is invalid.
            return self._walk_path(start_fd, path, follow_symlink)
        self._fds.append(fd)
        return fd

    def _walk_path(self, fd: int, path: bytes, follow_symlink: bool) -> int:
        """Resolve one component at a time, because the kernel would resolve /proc/self to the supervisor."""
        symlink_count = 0
        while remainder := path.lstrip(b"/"):
            name, separator, remainder = remainder.partition(b"/")
            path = separator + remainder
            parent_fd, fd = fd, self._open_path_fd(name, os.O_NOFOLLOW, fd)
            if stat.S_ISLNK(os.fstat(fd).st_mode) and (path or follow_symlink):
                symlink_count += 1
                if symlink_count > MAX_SYMLINKS:
                    raise build_os_error(errno.ELOOP)
                fd, target = self._expand_symlink(parent_fd, name)
                path = target + path
            self._close_other_fds(fd)
        if path and not stat.S_ISDIR(os.fstat(fd).st_mode):  # A trailing slash requires a directory.
            raise build_os_error(errno.ENOTDIR)
        return fd

    def _expand_symlink(self, parent_fd: int, name: bytes) -> tuple[int, bytes]:
        """Return the fd at which resolution continues, and the path to resolve from it."""
        is_procfs = os.fstat(parent_fd).st_dev == os.stat("/proc").st_dev
        match os.readlink(get_fd_path(parent_fd)).split(b"/")[1:] if is_procfs else []:
            case [b"proc"] if name in (b"self", b"thread-self"):
                pid = int(read_proc_field(f"/proc/{self._thread_id}/status", b"Tgid"))
                return parent_fd, b"%d" % pid if name == b"self" else b"%d/task/%d" % (pid, self._thread_id)
            case [b"proc", process_directory, *_] if process_directory.isdigit():
                # A magic link. Landlock denies the command those of processes outside its domain.
                if not is_descendant(int(process_directory)):
                    raise build_os_error(errno.EACCES)
                return self._open_path_fd(name, 0, parent_fd), b""
        target = os.readlink(name, dir_fd=parent_fd)
        return self._open_root() if target.startswith(b"/") else parent_fd, target

    def _close_other_fds(self, retained_fd: int) -> None:
        """Close the fds of the components already resolved, since a path can have more than RLIMIT_NOFILE."""
        self._fds.remove(retained_fd)
        self.close()
        self._fds, self._memory_fd = [retained_fd], None

    def _open_root(self) -> int:
        return self._open_path_fd(f"/proc/{self._thread_id}/root")

    def _open_path_fd(self, path: str | bytes, flags: int = 0, dirfd: int | None = None) -> int:
        self._fds.append(os.open(path, os.O_PATH | flags, dir_fd=dirfd))
        return self._fds[-1]

    def _read_memory(self, address: int, max_size: int) -> bytes:
        """Read up to the first unmapped page. Raise PermissionError if the caller is not dumpable."""
        if self._memory_fd is None:
            self._memory_fd = os.open(f"/proc/{self._thread_id}/mem", os.O_RDONLY)
            self._fds.append(self._memory_fd)
        try:
            return os.pread(self._memory_fd, max_size, address)
        except OSError, OverflowError:
            raise build_os_error(errno.EFAULT) from None
