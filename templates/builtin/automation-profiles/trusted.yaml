name: builtin/trusted
description: Asks only before Apply
