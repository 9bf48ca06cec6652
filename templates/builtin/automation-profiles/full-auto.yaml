name: builtin/full-auto
description: Applies by itself when confident
apply: 0.8
