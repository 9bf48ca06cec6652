name: builtin/add-tests
description: Add tests for a file or directory
tags: [tests]
arguments:
  - name: path
    description: The code to test
    required: true
long_description: |
  Add tests for {{ path }}

  Follow the project's own test layout and tools. Cover the behaviour that callers rely on, then the edges and errors.
  Assert real values, and do not mock the code under test. If a test shows a fault, leave the code as it is, leave that
  test out, and describe the fault in your report.
definition_of_done: New tests for {{ path }} pass, each would fail if the behaviour broke, and no other code has changed.
contract:
  required_evidence_tools: [run_command]
