name: builtin/git
description: Read the history
tools: [git_status, git_diff, git_log, git_blame]
