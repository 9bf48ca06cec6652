name: builtin/forge
description: Issues, comments, labels and pull requests. Each write needs an allowance.
tools: [list_issues, read_issue, read_pr_diff, list_labels, create_issue, comment, close, review_request,
        label_add, label_remove, label_create, label_update, create_pr, push]
