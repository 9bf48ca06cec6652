# Hooks for the pre-commit framework. Each runs the repo's CleverAgents triggers for one git event.
- id: cleveragents-pre-commit
  name: CleverAgents pre-commit triggers
  entry: cleveragents hooks run pre-commit
  language: python
  stages: [pre-commit]
  verbose: true  # shows the findings of a gate that passes
  always_run: true
  pass_filenames: false
- id: cleveragents-pre-push
  name: CleverAgents pre-push triggers
  entry: cleveragents hooks run pre-push
  language: python
  stages: [pre-push]
  verbose: true  # shows the findings of a gate that passes
  always_run: true
  pass_filenames: false
- id: cleveragents-post-commit
  name: CleverAgents post-commit triggers
  entry: cleveragents hooks run post-commit
  language: python
  stages: [post-commit]
  always_run: true
  pass_filenames: false
- id: cleveragents-post-merge
  name: CleverAgents post-merge triggers
  entry: cleveragents hooks run post-merge
  language: python
  stages: [post-merge]
  always_run: true
  pass_filenames: false
- id: cleveragents-post-checkout
  name: CleverAgents post-checkout triggers
  entry: cleveragents hooks run post-checkout
  language: python
  stages: [post-checkout]
  always_run: true
  pass_filenames: false
- id: cleveragents-post-rewrite
  name: CleverAgents post-rewrite triggers
  entry: cleveragents hooks run post-rewrite
  language: python
  stages: [post-rewrite]
  always_run: true
  pass_filenames: false
