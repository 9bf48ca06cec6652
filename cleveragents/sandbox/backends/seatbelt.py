"""The Seatbelt (macOS) backend, which uses `sandbox-exec`. If two rules match, the later one applies."""

from pathlib import Path

from cleveragents.sandbox.backends.access import AccessPolicy

SANDBOX_EXEC_PATH = "/usr/bin/sandbox-exec"

BASE_PROFILE = """\
(version 1)
(deny default)
(allow process-fork process-exec)
(deny process-info*)
(allow process-info* (target same-sandbox))
(allow signal (target same-sandbox))
(allow sysctl-read)
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow ipc-posix-sem ipc-posix-shm)
(allow mach-lookup
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.notification_center")
  (global-name "com.apple.system.logger")
  (global-name "com.apple.bsd.dirhelper"))
(allow file-read-metadata)
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom") (literal "/dev/autofs_nowait"))
(allow file-read* file-write-data file-ioctl
  (literal "/dev/null") (literal "/dev/zero") (literal "/dev/tty") (literal "/dev/dtracehelper") (subpath "/dev/fd"))
(allow system-socket (socket-domain AF_UNIX))
"""

# System services perform name resolution and certificate validation.
NETWORK_PROFILE = """\
(allow system-socket)
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder") (control-name "com.apple.netsrc"))
(allow network-bind network-inbound (local ip "*:*"))
(allow mach-lookup
  (global-name "com.apple.SystemConfiguration.DNSConfiguration")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.dnssd.service")
  (global-name "com.apple.networkd")
  (global-name "com.apple.ocspd")
  (global-name "com.apple.trustd")
  (global-name "com.apple.trustd.agent"))
"""


def build_arguments(access: AccessPolicy) -> list[str]:
    """Return the `sandbox-exec` arguments. Paths are passed as parameters, so no file name is parsed as a rule."""
    parameters: dict[Path, str] = {}

    def format_rule(action: str, filter_type: str, paths: list[Path]) -> str:
        names = [parameters.setdefault(path, f"PATH_{len(parameters)}") for path in paths]
        filters = "".join(f' ({filter_type} (param "{name}"))' for name in names)
        return f"({action}{filters})\n" if paths else ""  # With no filter, a rule would match everything.

    # getcwd() reads each ancestor of the working directory.
    ancestors = sorted({parent for path in (*access.readable, *access.writable) for parent in path.parents})
    profile = (
        BASE_PROFILE
        + format_rule("allow file-read-data", "literal", ancestors)
        + format_rule("allow file-read* file-map-executable", "subpath", [*access.readable, *access.writable])
        + format_rule("allow file-write*", "subpath", access.writable)
        + format_rule("allow network-bind network-inbound network-outbound", "subpath", access.writable)
        + format_rule("deny file-write*", "subpath", access.protected)
        + format_rule("deny file-write-unlink", "literal", access.writable)
        + (NETWORK_PROFILE if access.allows_network else "")
    )
    definitions = [argument for path, name in parameters.items() for argument in ("-D", f"{name}={path}")]
    return [SANDBOX_EXEC_PATH, "-p", profile, *definitions]
