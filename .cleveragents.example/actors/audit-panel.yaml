name: audit-panel
description: Runs two reviews concurrently, then summarizes them
type: graph
route:
  entry_node: schema
  exit_nodes: [summary]
  nodes:
    - id: schema
      type: tool
      config: {tool: list-tables}
    - id: security
      type: agent
      config: {actor: reviewer, read_only: true, prompt: Find security holes in api/.}
    - id: queries
      type: agent
      config:
        actor: reviewer
        read_only: true
        prompt: Find slow queries on {{ nodes.schema.tables | join(", ") }}.
    - id: summary  # a node without a prompt receives the goal and the other nodes' outputs
      type: agent
      config: {actor: reviewer}
  edges:
    - {source: schema, target: security}
    - {source: schema, target: queries, condition: "length(schema.tables) > `0`"}
    - {source: security, target: summary}
    - {source: queries, target: summary}
