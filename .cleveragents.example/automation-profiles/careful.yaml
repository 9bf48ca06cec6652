name: careful
description: Requires approval for low-confidence decisions and dependency changes
decisions: 0.6
ask:
  paths: [requirements*.txt]
