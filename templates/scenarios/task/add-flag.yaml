description: Add an option to a command and keep its default output
repo:
  files:
    count.py: |
      import argparse
      import sys

      parser = argparse.ArgumentParser()
      args = parser.parse_args()
      text = sys.stdin.read()
      print(len(text.splitlines()), "lines,", len(text.split()), "words")
args:
  goal: Give count.py a --json option that prints an object with the keys lines and words.
checks: echo a b | python3 count.py --json
hidden:
  checks:
    - test "$(printf 'a b\nc\n' | python3 count.py)" = "2 lines, 3 words"
    - >-
      printf 'a b\nc\n' | python3 count.py --json |
      python3 -c "import json, sys; assert json.load(sys.stdin) == {'lines': 2, 'words': 3}"
golden:
  source: model-written
  calls:
    - tool: write_file
      args:
        path: count.py
        content: |
          import argparse
          import json
          import sys

          parser = argparse.ArgumentParser()
          parser.add_argument("--json", action="store_true")
          args = parser.parse_args()
          text = sys.stdin.read()
          counts = {"lines": len(text.splitlines()), "words": len(text.split())}
          print(json.dumps(counts) if args.json else "{lines} lines, {words} words".format(**counts))
