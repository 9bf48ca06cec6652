# cleveragents plan use release --arg version=1.4.0
name: release
description: Set the version to {{ version }}
arguments:
  - name: version
    required: true
inputs_schema:
  properties:
    version: {pattern: '^\d+\.\d+\.\d+$'}
definition_of_done: api/VERSION contains {{ version }}.
execution_actor: version-setter
allow:
  - op: write_file
    paths: [api/VERSION]
