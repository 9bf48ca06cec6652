"""What commit 5edf89e printed for the fixture, and a comparison that permits new fields."""

import json

from released.snapshot import DATA_DIRECTORY

EXPECTED = json.loads((DATA_DIRECTORY / "expected.json").read_text())
PLANS = EXPECTED["plans"]


def get_plan_id(name):
    return PLANS[name]["status"]["id"]


def select_fields(actual, expected):
    """Return `actual` without the object keys that `expected` lacks, at any depth."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_fields(actual[key], value) for key, value in expected.items() if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_fields, actual, expected, strict=True))
    return actual
