name: backend
description: The service and its database
resources: [api, schema]
invariants: [A migration that is committed never changes.]
validations: [few-tables]
config:
  plan: {max_repairs: 5}
