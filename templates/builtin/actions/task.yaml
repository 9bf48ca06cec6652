name: builtin/task
description: A free-form task. `cleveragents run` uses this action.
arguments:
  - name: goal
    description: What to do
    required: true
definition_of_done: Everything that the goal asks for is done, and nothing that worked before is broken.
