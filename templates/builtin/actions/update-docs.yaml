name: builtin/update-docs
description: Bring the documentation in line with the code
tags: [docs]
arguments:
  - name: topic
    description: What to document. The default is what the latest commits changed.
long_description: |
  Update the docs for {{ topic or "the latest commits" }}

  Compare what the documentation says with what the code does, and rewrite what is out of date. Check every name,
  default and example against the code. Keep each document's own voice and length.
definition_of_done: The documentation on this is true and complete, and no code has changed.
allow:
  - op: write_file
    paths: ["*.md", "*.mdx", "*.rst", "*.adoc", README, README.txt, docs/, doc/]
