name: api
path: api
references: [schema]
