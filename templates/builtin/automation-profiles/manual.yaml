name: builtin/manual
description: Asks at every gate
strategize: ask
execute: ask
decisions: ask
repairs: ask
subplans: ask
