name: builtin/subplans
description: Hand parts of the goal to plans of their own
tools: [spawn_subplans]
