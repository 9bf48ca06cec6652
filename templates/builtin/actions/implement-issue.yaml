name: builtin/implement-issue
description: Implement an issue, and open a pull request
tags: [forge]
arguments: [{name: issue, type: integer, required: true, description: The issue's number}]
long_description: |
  Implement issue {{ issue }}

  Read it with read_issue. Make the change, with tests, and call create_pr. If the issue is too unclear to act on, ask
  in one comment there, and report that you are blocked.
definition_of_done: What issue {{ issue }} asks for is done and tested.
contract:
  required_evidence_tools: [read_issue]
allow:
  - {op: write_file}
  - {op: create_pr, labels: [], max: 1}
  - {op: comment, on: issue, max: 1}
