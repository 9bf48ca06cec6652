name: version-setter
description: Write the new version
type: tool
steps:
  - tool: write_file
    args: {path: api/VERSION, content: "{{ version }}\n"}
