name: new-migration
description: Write the next numbered migration
input_schema:
  required: [title, sql]
  properties:
    title: {type: string, pattern: "^[a-z_]+$"}
    sql: {type: string}
command: |
  number=$(printf %04d $(( $(ls api/migrations | wc -l) + 1 )))
  printf '%s\n' {{ sql }} > api/migrations/"$number"_{{ title }}.sql
