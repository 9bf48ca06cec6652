name: schema
type: migrations
path: api/migrations
validations: [migrations-run]  # runs in this directory when a plan modifies it
tools: [new-migration]  # available only to plans whose project links this resource
