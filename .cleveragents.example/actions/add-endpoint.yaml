# cleveragents plan use add-endpoint backend --arg route=/orders
name: add-endpoint
version: 1.0.0
description: Add an HTTP endpoint to the service
tags: [api]
arguments:
  - name: route
    description: The URL path, such as /orders
    required: true
  - name: method
    choices: [GET, POST, PUT, DELETE]
    default: GET
inputs_schema:
  properties:
    route: {pattern: ^/}
long_description: |
  Add {{ method }} {{ route }}

  Follow the handlers in api/. If it needs a new table, make the migration with new-migration.
definition_of_done: "{{ method }} {{ route }} works, has a test, and is in the changelog."
execution_actor: engineer
review_actor: reviewer
invariants: [Existing responses keep their fields.]
automation_profile: careful
