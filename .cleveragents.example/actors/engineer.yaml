# `model` is omitted, so each user's default model is used.
name: engineer
description: Writes the service's code
system_prompt: You work on a small HTTP service. Prefer the standard library.
skills: [team]
context:
  include_files: [README.md]
