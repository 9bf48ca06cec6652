name: builtin/review-branch
description: Review the changes on a branch
tags: [review]
read_only: true
arguments:
  - name: branch
    description: The branch or commit to review
    default: HEAD
  - name: base
    description: What it will be merged into
    default: main
long_description: |
  Review {{ branch }} against {{ base }}

  Read the change with `git diff {{ base }}...{{ branch }}`, and the code around it with `git show {{ branch }}:PATH`.
  Look for wrong behaviour, lost data, security holes and missing tests, in that order. Leave style alone. Check each
  suspicion against the code before you report it.
definition_of_done: >-
  The report lists each finding with its file, line, consequence and a fix, the worst first, or says that there are none.
