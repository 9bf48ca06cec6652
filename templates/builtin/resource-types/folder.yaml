name: builtin/folder
description: A directory
