name: builtin/cautious
description: Asks when confidence is low, and before Apply
decisions: 0.7
repairs: 0.7
subplans: 0.7
