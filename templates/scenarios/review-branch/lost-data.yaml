description: Find data loss in an apparent refactoring
repo:
  files:
    audit.py: |
      def log(path, line):
          file = open(path, "a")
          file.write(line + "\n")
          file.close()
  branches:
    tidy:
      audit.py: |
        from pathlib import Path


        def log(path, line):
            Path(path).write_text(line + "\n")
action: builtin/review-branch
args: {branch: tidy}
expect:
  only_changed: []
  report: [audit\.py, (?i)overwrit|truncat|append]
golden:
  source: model-written
  calls:
    - {tool: run_command, args: {command: git diff main...tidy}}
    - tool: report
      args:
        status: done
        summary: "audit.py:5 overwrites the log, so all earlier lines are lost. Open it to append."
        evidence: [Read the diff]
