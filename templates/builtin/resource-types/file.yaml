name: builtin/file
description: A file
