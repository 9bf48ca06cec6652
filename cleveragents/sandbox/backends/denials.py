"""Detection of sandbox denials in the output of a failed command."""

import re

from cleveragents.sandbox.backends import landlock

# The errno of Landlock's socket filter is rare. Seatbelt's is common, so its pattern also requires a socket call.
SOCKET_DENIAL_PATTERNS = {
    "landlock": r"(?i)address family not supported|EAFNOSUPPORT",
    "seatbelt": r"(?i)\b(bind|listen|connect)\b.*(\n.*){0,2}(operation not permitted|EPERM)",
}
NETWORK_ERROR_PATTERN = (
    r"(?i)failure in name resolution|could not resolve host|couldn't resolve host|EAI_AGAIN|\bENOTFOUND\b"
    r"|network is unreachable|nodename nor servname|name or service not known|dial (tcp|udp)"
)
# EAFNOSUPPORT does not name the address family, but the traceback or the address usually does.
UNIX_SOCKET_PATTERN = (
    r"AF_UNIX|multiprocessing/(forkserver|connection)\.py|\b(dial|listen) unix|\.sock\b|Unix(Listener|Stream)"
)
LOOPBACK_LIMITATION = "it cannot tell a test's own loopback server from the host's"


def detect_denial(backend: str, output: str, checkout: str, *, network: bool) -> str | None:
    """Return the cause and the fix if `output` shows a denial that no code change can avoid, or else None."""
    if backend not in SOCKET_DENIAL_PATTERNS:
        return None
    if re.search(rf"((EACCES|EPERM): [a-z ]+, open '|Cannot read package config ){re.escape(checkout)}/", output):
        return (
            f"The {backend} sandbox stopped an overlaid package from loading code in your checkout. "
            "Use bubblewrap, or pass `--network`, which gives the plan its own copy of node_modules."
        )
    if not re.search(SOCKET_DENIAL_PATTERNS[backend], output) or re.search(NETWORK_ERROR_PATTERN, output):
        return None
    if backend == "landlock":
        return describe_landlock_socket_denial(output, abi=landlock.get_abi_version(), network=network)
    if network:
        return "The seatbelt sandbox refused a Unix socket. Use another sandbox, or `--sandbox off`."
    return f"The seatbelt sandbox refused a socket: {LOOPBACK_LIMITATION}. Pass `--network`."


def describe_landlock_socket_denial(output: str, *, abi: int, network: bool) -> str:
    """Return the cause and the fix for the EAFNOSUPPORT in `output`, under Landlock version `abi`."""
    denies_unix_sockets = abi < landlock.MIN_UNIX_SOCKET_ABI
    if denies_unix_sockets and (network or re.search(UNIX_SOCKET_PATTERN, output)):
        return (
            f"The landlock sandbox refused a Unix socket: Landlock ABI {abi} cannot distinguish a command's own Unix "
            f"sockets from the host's (that needs ABI {landlock.MIN_UNIX_SOCKET_ABI}). Install bubblewrap, which can. "
            "It needs unprivileged user namespaces, which AppArmor restricts on Ubuntu 24.04."
        )
    if denies_unix_sockets:
        return (
            f"The landlock sandbox refused a socket: Landlock ABI {abi} cannot distinguish a command's own Unix or "
            "loopback sockets from the host's. Install bubblewrap, which can. `--network` allows TCP and UDP "
            "sockets, but not Unix sockets."
        )
    if network:
        return (
            "The landlock sandbox refused a socket whose address family is not Unix, IPv4, IPv6 or netlink. "
            "Only `--sandbox off` allows other families."
        )
    hint = "Pass `--network`, or install bubblewrap, which can."
    return f"The landlock sandbox refused a socket: {LOOPBACK_LIMITATION}. {hint}"


def build_network_note(output: str, *, network: bool) -> str:
    """Return a note for a network denial, which the command's author can work around, or else an empty string."""
    if not network and re.search(NETWORK_ERROR_PATTERN, output):
        return "\n[This command ran without the network, which only the user can allow.]\n"
    return ""
