"""Perform a Landlock command's metadata syscalls for it, inside its writable paths only.

seccomp blocks the calling thread and notifies the supervisor, which opens the target, checks the open file and changes
that same file. The syscall itself never continues, because its path could change after the check.

The supervisor is a thread of the reaper: Yama lets only an ancestor read the command's memory, capabilities are per
thread, and a blocked filesystem must not delay the reaper's timeout. If it ends, the syscalls fail with ENOSYS.
"""

import _signal as signal  # type: ignore[import-not-found]  # The private modules import faster than their wrappers.
import _socket as socket
import _thread
import ctypes
import errno
import os
import select
import stat
import struct

from cleveragents.sandbox.backends import landlock, seccomp
from cleveragents.sandbox.backends.caller import CallingThread, build_os_error, get_fd_path, read_proc_field
from cleveragents.sandbox.backends.metadata import MetadataRequest
from cleveragents.sandbox.backends.seccomp import check_result, libc

NOTIF_RECV, NOTIF_SEND, NOTIF_ID_VALID, NOTIF_SET_FLAGS = map(
    ctypes.c_ulong, (0xC0502100, 0xC0182101, 0x40082102, 0x40082104)
)
SYNC_WAKE_UP = ctypes.c_ulong(1)
NOTIFICATION = struct.Struct("QI4xi12x6Q")  # The ID, the thread ID, the syscall number and its six arguments.
RESPONSE = struct.Struct("Q8xi4x")  # The ID and the negated errno.
JOIN_TIMEOUT_SECONDS = 5


class MetadataSupervisor:
    """Create this before the fork. The child calls `install_filter`, and the parent `start_thread`, `join_thread`."""

    def __init__(self, writable_paths: list[bytes]) -> None:
        self._writable_prefixes = tuple(path.rstrip(b"/") + b"/" for path in writable_paths)
        self._mount_ids: set[int] = set()
        self._parent_socket, self._child_socket = socket.socketpair()

    def install_filter(self, program: bytes) -> None:
        """Install `program` in this process, send its listener to the supervisor, and verify that it is served."""
        try:
            listener = seccomp.install_with_listener(program)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            raise OSError(
                "the Landlock sandbox needs a seccomp listener, and this process already has one (from an outer "
                "sandbox, a container runtime or WSL's mirrored networking). Install bubblewrap, or run outside it."
            ) from None
        self._child_socket.sendmsg([b"\0"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))])
        os.close(listener)
        try:
            os.chmod("", 0)
        except FileNotFoundError:  # The supervisor has read the empty path.
            return
        except OSError as error:
            raise OSError(
                f"the Landlock sandbox cannot read the command's syscall arguments from /proc ({error.strerror}). "
                "Install bubblewrap, or check that kernel.yama.ptrace_scope is 0 or 1."
            ) from None

    def start_thread(self) -> None:
        self._child_socket.close()
        self._thread = _thread.start_joinable_thread(self._serve_notifications)

    def join_thread(self) -> None:
        """Wait for the thread, which ends when every process of the command has been reaped."""
        self._thread.join(JOIN_TIMEOUT_SECONDS)

    def _serve_notifications(self) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGCHLD, signal.SIGTERM))
            landlock.drop_capabilities()
            _, control_messages, _, _ = self._parent_socket.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
        finally:
            self._parent_socket.close()
        if not control_messages:  # The command could not start.
            return
        (listener,) = struct.unpack("i", control_messages[0][2])
        try:
            libc.ioctl(listener, NOTIF_SET_FLAGS, SYNC_WAKE_UP)  # Lowers the latency from Linux 6.6.
            poller = select.poll()
            poller.register(listener, select.POLLIN)
            while not poller.poll()[0][1] & (select.POLLHUP | select.POLLNVAL):
                self._handle_notification(listener)
        finally:
            os.close(listener)

    def _handle_notification(self, listener: int) -> None:
        notification = ctypes.create_string_buffer(NOTIFICATION.size)
        if libc.ioctl(listener, NOTIF_RECV, notification) < 0:  # A signal has interrupted the caller.
            return
        notification_id, thread_id, syscall_number, *registers = NOTIFICATION.unpack(notification)
        caller, error_number = CallingThread(thread_id), 0
        try:
            request = MetadataRequest(caller, syscall_number, registers)
            check_result(libc.ioctl(listener, NOTIF_ID_VALID, notification))  # Detects a reused `thread_id`.
            if not self._is_allowed(request):
                raise build_os_error(errno.EACCES)
            request.operation(get_fd_path(request.target_fd))
        except OSError as error:
            error_number = error.errno or errno.EACCES
        finally:
            caller.close()
        libc.ioctl(listener, NOTIF_SEND, RESPONSE.pack(notification_id, -error_number))

    def _is_allowed(self, request: MetadataRequest) -> bool:
        path, status = os.readlink(get_fd_path(request.target_fd)), os.fstat(request.target_fd)
        if not path.startswith(b"/"):
            return stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)
        if status.st_nlink == 0 and path.endswith(b" (deleted)"):  # Includes memfd and O_TMPFILE files.
            return True
        is_shared_memory = stat.S_ISREG(status.st_mode) and os.fsdecode(path).startswith(f"{landlock.SHARED_MEMORY}/")
        is_device_touch = request.sets_current_time and os.fsdecode(path) in landlock.DEVICES
        is_writable = (path + b"/").startswith(self._writable_prefixes) or is_shared_memory or is_device_touch
        return is_writable and self._is_in_mount_namespace(request.target_fd)

    def _is_in_mount_namespace(self, fd: int) -> bool:
        """Return False for a detached or foreign mount, whose paths are relative to another root and unreliable."""
        mount_id = int(read_proc_field(f"/proc/self/fdinfo/{fd}", b"mnt_id"))
        if mount_id not in self._mount_ids:
            with open("/proc/self/mountinfo", "rb") as mountinfo:
                # Parent IDs are included, because in a chroot the mount that contains the root has no line.
                self._mount_ids = {int(field) for line in mountinfo for field in line.split()[:2]}
        return mount_id in self._mount_ids
