import pytest

from cleveragents.definitions.rules import Allowance
from cleveragents.tools.permissions.allowances import Allowances, is_glob_match


@pytest.mark.parametrize(
    ("glob", "matching_path", "other_path"),
    [
        ("*.md", "docs/deep/a.md", "a.mdx"),
        ("docs/*.md", "docs/a.md", "docs/deep/a.md"),
        ("docs/**/*.md", "docs/a.md", "other/docs/a.md"),
        ("docs/**", "docs/deep/a.md", "docs2/a.md"),
        ("./docs/", "docs/deep/a.md", "docs.md"),
        ("a?.py", "ab.py", "a/.py"),
        ("a[1].py", "a[1].py", "a1.py"),
        ("src/**", "src/line\nbreak", "SRC/a"),
    ],
)
def test_glob_matches_only_its_paths(glob, matching_path, other_path):
    assert is_glob_match(matching_path, [glob])
    assert not is_glob_match(other_path, [glob])


def allow_paths(*globs):
    return [Allowance(op="write_file", paths=list(globs))]


def test_protected_path_needs_an_explicit_glob():
    path = ".github/workflows/ci.yml"
    assert Allowances(allow_paths("**")).get_denial_reason(path)
    assert Allowances(allow_paths(".github/workflows/*")).get_denial_reason(path) is None


def test_subplan_allowances_cannot_exceed_its_ancestors():
    allowances = Allowances(allow_paths("**"), ancestor_allowances=[allow_paths("src/**")])
    assert allowances.get_denial_reason("src/a.py") is None
    assert allowances.get_denial_reason("docs/a.md")


def test_innermost_resource_decides_whether_a_path_is_writable():
    allowances = Allowances(writable_paths=[".", "vendor/ours"], read_only_paths=["vendor"])
    assert allowances.get_denial_reason("vendor/ours/a.py") is None
    assert allowances.get_denial_reason("vendor/theirs/a.py")
