"""Strings that plan files, journals and commit messages store, and that the code later matches.

They are part of the stored formats: changing one breaks the plans that users already have.
"""

# The `question` of a decision.
STRATEGY_QUESTION = "How will the goal be reached?"
DEFINED_SUBPLANS_QUESTION = "Which subplans does the action define?"
SPAWNED_SUBPLANS_QUESTION = "Which parts are handed to subplans?"

# Commit subjects, and the start of the amendment that records a conflict's resolution.
SNAPSHOT_SUBJECT = "Snapshot of uncommitted work"
SYNC_SUBJECT_TEMPLATE = "Merge {target} into the plan"
CONFLICT_AMENDMENT_PREFIX = "Conflicts"

# The `topic` of an approval, which `plan approve --always` stores.
UNCONFINED_TOPIC = "unconfined commands"
NETWORK_TOPIC = "commands with the network"

# The start of the `aside` of a graph node's events, and of the `request` of a profile gate's approval.
NODE_PREFIX = "node"
GATE_PREFIX = "gate"


def is_gate_request(request: str, *gate_names: str) -> bool:
    """Return whether the approval id `request` belongs to one of these gates of an automation profile."""
    return request.startswith(tuple(f"{GATE_PREFIX} {name} " for name in gate_names))
