name: builtin/repo
description: A git repository
