name: builtin/submodule
description: A git submodule, which plans cannot change
