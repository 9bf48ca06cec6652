name: builtin/go-module
description: A Go module
markers: [go.mod]
