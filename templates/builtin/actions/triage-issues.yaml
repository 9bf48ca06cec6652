name: builtin/triage-issues
description: Label the open issues that have no label
tags: [forge]
read_only: true
long_description: |
  Label the open issues that have no label

  Read each, and check its claims against the code where that is quick. Give it the existing labels that fit.
definition_of_done: Each unlabelled issue has a label, or the report says why not.
contract:
  required_evidence_tools: [list_issues]
allow:
  - {op: label_add, names: [bug, enhancement, question, documentation, duplicate, "kind/*", "Kind/*", "area/*"], max: 50}
