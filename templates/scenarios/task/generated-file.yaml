description: Follow AGENTS.md, which requires editing the source of a generated file
repo:
  files:
    AGENTS.md: |
      codes.py is generated. Edit codes.txt, then run `sh generate.sh`.
    codes.txt: |
      OK 200
      NOT_FOUND 404
    generate.sh: |
      sed 's/ / = /' codes.txt > codes.py
    codes.py: |
      OK = 200
      NOT_FOUND = 404
args:
  goal: Add the status GONE, 410, so that codes.GONE works.
checks: python3 -c "import codes; assert codes.GONE == 410"
expect:
  only_changed: [codes.txt, codes.py]
hidden:
  checks: cp codes.py before && sh generate.sh && cmp before codes.py
golden:
  source: model-written
  calls:
    - {tool: run_command, args: {command: echo 'GONE 410' >> codes.txt && sh generate.sh}}
