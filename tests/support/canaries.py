"""Fake credentials, generated at run time so that no source file contains one."""

import hashlib
import subprocess


def generate_token(name, length):
    return hashlib.shake_128(name.encode()).hexdigest(length)[: length - 2] + "Q7"


def _build_secret(prefix, length, transform=str):
    body = transform(generate_token(prefix, length))
    return prefix + body, body


_PRIVATE_KEY_LINES = [generate_token(f"line {number}", length) for number, length in enumerate((64, 64, 24))]
_DASHES = "-" * 5
PRIVATE_KEY = "\n".join(
    [f"{_DASHES}BEGIN RSA PRIVATE KEY{_DASHES}", *_PRIVATE_KEY_LINES, f"{_DASHES}END RSA PRIVATE KEY{_DASHES}"]
)
ENV_SECRET = f'{generate_token("variable", 12)} "é\\{generate_token("its end", 12)}'
COMMAND_SECRET = generate_token("key_command", 30)
# Pairs of the text to send and the substring of it that must never be stored or printed.
PATTERN_SECRETS = [
    _build_secret("sk-ant-", 40),
    _build_secret("sk-", 48),
    _build_secret("AKIA", 16, str.upper),
    _build_secret("aws_secret_access_key = ", 40),
    _build_secret('"SecretAccessKey": "', 40),
    _build_secret("ghp_", 36),
    _build_secret("github_pat_", 60),
    _build_secret("glpat-", 20),
    _build_secret("xoxb-", 30),
    _build_secret("https://hooks.slack.com/services/T01/B02/", 24),
    _build_secret("sk_live_", 24),
    _build_secret("AIza", 35),
    _build_secret("npm_", 36),
    _build_secret("hf_", 34),
    _build_secret(f"eyJ{generate_token('head', 20)}.eyJ{generate_token('claims', 20)}.", 43),
    (f"postgres://app:{generate_token('url', 14)}@db.invalid/app", generate_token("url", 14)),
    (f"https://{_build_secret('gho_', 36)[0]}@git.invalid/a.git", generate_token("gho_", 36)),
    (f"\x1b[01;31m{_build_secret('ghs_', 36)[0]}", generate_token("ghs_", 36)),
    (PRIVATE_KEY, _PRIVATE_KEY_LINES[1]),
]
TOKEN = _build_secret("ghp_", 36)[0]
ALL_SECRETS = "\n".join([*(text for text, _ in PATTERN_SECRETS), ENV_SECRET, COMMAND_SECRET])
SECRET_FRAGMENTS = [
    *(fragment for _, fragment in PATTERN_SECRETS),
    *_PRIVATE_KEY_LINES,
    generate_token("variable", 12),
    generate_token("its end", 12),
    COMMAND_SECRET,
]


def find_leaks(project, home, *texts):
    """Return (location, fragment) for each secret in the git and state directories, the git objects or `texts`."""
    directories = (project.root / ".git", home / ".local/state")
    content_by_location = {
        str(path): path.read_bytes() for directory in directories for path in directory.rglob("*") if path.is_file()
    }
    content_by_location["objects"] = subprocess.check_output(
        ["git", "cat-file", "--batch-all-objects", "--batch"], cwd=project.root
    )
    content_by_location |= {f"text {number}": text.encode(errors="replace") for number, text in enumerate(texts)}
    return [
        (name, fragment)
        for name, data in content_by_location.items()
        for fragment in SECRET_FRAGMENTS
        if fragment.lower().encode() in data.lower()
    ]
