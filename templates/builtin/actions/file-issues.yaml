name: builtin/file-issues
description: Review a file or directory, and file an issue for each real fault
tags: [forge, review]
read_only: true
arguments: [{name: path, default: ., description: The code to review}]
long_description: |
  Review {{ path }}, and file issues

  Look for wrong behaviour, lost data and missing tests. File only what you have confirmed, and what list_issues does
  not already have. Each issue gives the file and line, how to see the fault, and a fix. Issues are public, so describe
  a security hole only in your report.
definition_of_done: Each of the worst confirmed faults has an issue, and the report lists them.
contract:
  required_evidence_tools: [list_issues]
allow:
  - {op: create_issue, labels: [bug], max: 5}
