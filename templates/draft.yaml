# A draft plan. Run it with `cleveragents plan execute` and this file's path.
# After the plan is applied, this file is its record. Your comments are preserved.

goal: |
  $title

# definition_of_done: The criteria by which a reviewer accepts the result.
# checks:
#   - pytest -q
# invariants:
#   - The public API does not change.

# Set this to `queued` to let a plan-file trigger or `cleveragents watch` start the plan.
processing_state: draft
