"""A seccomp filter for the syscalls that neither Landlock nor namespaces restrict."""

import ctypes
import errno
import os
import struct

AF_UNIX, AF_INET, AF_INET6, AF_NETLINK = 1, 2, 10, 16
SOCK_STREAM, SOCK_SEQPACKET, SOCK_TYPE_MASK = 1, 5, 0xF
IO_URING_SETUP = 425  # A ring can open sockets without calling socket().
X32_SYSCALL_BIT = 0x40000000
# The audit architecture, then the numbers of socket, socketpair, seccomp, and the three keyring syscalls.
MACHINES = {
    "x86_64": (0xC000003E, 41, 53, 317, (248, 249, 250)),
    "aarch64": (0xC00000B7, 198, 199, 277, (217, 218, 219)),
    "riscv64": (0xC00000F3, 198, 199, 277, (217, 218, 219)),
}

LOAD, AND, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
SYSCALL_NUMBER, ARCHITECTURE, FIRST_ARGUMENT, SECOND_ARGUMENT = 0, 4, 16, 24
ALLOW, NOTIFY, FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
FAIL_ENOSYS = FAIL | errno.ENOSYS
FAIL_EAFNOSUPPORT = FAIL | errno.EAFNOSUPPORT  # Otherwise rare, so a denial is recognizable in a command's output.
PR_SET_NO_NEW_PRIVS = 38
SET_MODE_FILTER, FLAG_NEW_LISTENER, FLAG_WAIT_KILLABLE_RECV = 1, 1 << 3, 1 << 5

libc = ctypes.CDLL(None, use_errno=True)


def build_filter(*, allow_inet: bool, allow_unix: bool, extra_rules: list[bytes] = []) -> bytes:
    """Return a classic BPF program that allows only the given socket families. It is empty on an unknown machine."""
    if (machine := MACHINES.get(os.uname().machine)) is None:
        return b""
    architecture, socket, socketpair, _, keyrings = machine
    families = [AF_NETLINK, *([AF_INET, AF_INET6] if allow_inet else []), *([AF_UNIX] if allow_unix else [])]
    program = [
        _pack_instruction(LOAD, ARCHITECTURE),
        _pack_instruction(IF_EQUAL, architecture, skip_if_true=1),
        _pack_instruction(RETURN, FAIL_ENOSYS),
        _pack_instruction(LOAD, SYSCALL_NUMBER),
        _pack_instruction(IF_AT_LEAST, X32_SYSCALL_BIT, skip_if_false=1),
        _pack_instruction(RETURN, FAIL_ENOSYS),
    ]
    for number in (IO_URING_SETUP, *keyrings):
        program += build_syscall_rule(number, FAIL_ENOSYS)
    program += _build_branch(socket, [_pack_instruction(LOAD, FIRST_ARGUMENT), *_build_allowlist(families)])
    if not allow_unix:  # One end of a datagram pair can still send to any address.
        load_type = [_pack_instruction(LOAD, SECOND_ARGUMENT), _pack_instruction(AND, SOCK_TYPE_MASK)]
        program += _build_branch(socketpair, [*load_type, *_build_allowlist([SOCK_STREAM, SOCK_SEQPACKET])])
    return b"".join([*program, *extra_rules, _pack_instruction(RETURN, ALLOW)])


def build_syscall_rule(number: int, action: int) -> list[bytes]:
    return _build_branch(number, [_pack_instruction(RETURN, action)])


def build_ioctl_rule(number: int, actions: dict[int, int]) -> list[bytes]:
    """Return a rule that takes the action in `actions` for each ioctl request, and allows all other requests."""
    return _build_branch(number, [_pack_instruction(LOAD, SECOND_ARGUMENT), *_build_switch(actions, default=ALLOW)])


def build_listener_rule() -> list[bytes]:
    """Return a rule that rejects a new listener, which could approve supervised syscalls once ours is closed."""
    _, _, _, number, _ = MACHINES[os.uname().machine]
    instructions = [
        _pack_instruction(LOAD, SECOND_ARGUMENT),
        _pack_instruction(IF_ANY_BIT, FLAG_NEW_LISTENER, skip_if_false=1),
        _pack_instruction(RETURN, FAIL | errno.EBUSY),
        _pack_instruction(RETURN, ALLOW),
    ]
    return _build_branch(number, instructions)


def _pack_instruction(opcode: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", opcode, skip_if_true, skip_if_false, value)


def _build_branch(value: int, instructions: list[bytes]) -> list[bytes]:
    return [_pack_instruction(IF_EQUAL, value, skip_if_false=len(instructions)), *instructions]


def _build_switch(actions: dict[int, int], default: int) -> list[bytes]:
    """Return instructions that take the action in `actions` for the loaded value, or else `default`."""
    instructions = []
    for value, action in actions.items():
        instructions += _build_branch(value, [_pack_instruction(RETURN, action)])
    return [*instructions, _pack_instruction(RETURN, default)]


def _build_allowlist(values: list[int]) -> list[bytes]:
    return _build_switch(dict.fromkeys(values, ALLOW), default=FAIL_EAFNOSUPPORT)


def enforce_filter(program: bytes) -> None:
    _install_filter(program, 0)


def install_with_listener(program: bytes) -> int:
    """Install `program` and return its listener fd. No signal handler interrupts a syscall that is being served."""
    return _install_filter(program, FLAG_NEW_LISTENER | FLAG_WAIT_KILLABLE_RECV)


def _install_filter(program: bytes, flags: int) -> int:
    _, _, _, number, _ = MACHINES[os.uname().machine]
    buffer = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    call_prctl(PR_SET_NO_NEW_PRIVS, 1)
    return check_result(libc.syscall(number, SET_MODE_FILTER, flags, header))


def call_prctl(option: int, arg2: int, arg3: int = 0) -> None:
    check_result(libc.prctl(option, *map(ctypes.c_ulong, (arg2, arg3, 0, 0))))


def check_result(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
