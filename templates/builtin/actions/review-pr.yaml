name: builtin/review-pr
description: Review a pull request, in one comment
tags: [forge, review]
read_only: true
arguments: [{name: pr, type: integer, required: true, description: The pull request's number}]
long_description: |
  Review pull request {{ pr }}

  Read it with read_issue and read_pr_diff, and the code around it here. Look for wrong behaviour, lost data, security
  holes and missing tests. Check each suspicion against the code. Post the findings in one comment, the worst first.
definition_of_done: One comment gives each finding with its file, line and a fix, or says that there are none.
contract:
  required_evidence_tools: [read_pr_diff, comment]
allow:
  - {op: comment, on: pr, max: 1}
