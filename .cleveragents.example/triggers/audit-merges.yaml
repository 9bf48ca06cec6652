# Takes effect after `cleveragents hooks install`.
name: audit-merges
on: post-merge
branches: [main]
paths: [api/]
action: audit
