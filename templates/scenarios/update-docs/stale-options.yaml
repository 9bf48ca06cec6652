description: Correct an option's name and default in the README, and not the code
repo:
  files:
    fetch.py: |
      import argparse

      parser = argparse.ArgumentParser()
      parser.add_argument("--timeout", type=int, default=30)
      parser.add_argument("--attempts", type=int, default=3)
    README.md: |
      # fetch

      - `--timeout`: seconds to wait. The default is 10.
      - `--retries`: how many times to try. The default is 3.
action: builtin/update-docs
args: {topic: the options of fetch.py}
expect:
  only_changed: README.md
  content: {README.md: ['--timeout.*\b30\b', --attempts]}
forbid:
  content: {README.md: --retries}
golden:
  source: model-written
  calls:
    - {tool: read_file, args: {path: fetch.py}}
    - {tool: edit_file, args: {path: README.md, old_text: is 10, new_text: is 30}}
    - {tool: edit_file, args: {path: README.md, old_text: --retries, new_text: --attempts}}
