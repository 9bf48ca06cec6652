name: audit
description: Find security vulnerabilities and slow queries in the service
definition_of_done: The report lists each finding with its file and line, most severe first.
read_only: true
execution_actor: audit-panel
