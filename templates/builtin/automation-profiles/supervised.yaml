name: builtin/supervised
description: Asks before Execute and Apply
execute: ask
