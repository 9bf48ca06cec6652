name: local/comma-fixer
description: Remove one trailing comma before splitting the list, and document it in the README.
type: tool
steps:
  - tool: read_file
    args: {path: numbers_parser.py}
  - tool: edit_file
    args:
      path: numbers_parser.py
      old_text: .removesuffix("]").strip()
      new_text: .removesuffix("]").strip().removesuffix(",")
  - tool: run_command
    args: {command: echo 'A trailing comma is allowed.' >> README.md}
