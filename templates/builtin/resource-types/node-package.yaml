name: builtin/node-package
description: A Node package
markers: [package.json]
