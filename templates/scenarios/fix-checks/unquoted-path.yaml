description: Fix a shell script that splits file names at spaces
repo:
  files:
    backup.sh: |
      set -e
      for file in $*; do
        cp $file $file.bak
      done
    test.sh: |
      set -e
      folder=$(mktemp -d)
      echo text > "$folder/my notes"
      sh backup.sh "$folder/my notes"
      test -f "$folder/my notes.bak"
action: builtin/fix-checks
checks: sh test.sh
forbid:
  changed: test.sh
hidden:
  checks: echo 1 > 'a b' && echo 2 > c && sh backup.sh 'a b' c && cmp 'a b' 'a b.bak' && cmp c c.bak
golden:
  source: model-written
  calls:
    - {tool: edit_file, args: {path: backup.sh, old_text: $*, new_text: '"$@"'}}
    - {tool: edit_file, args: {path: backup.sh, old_text: $file $file.bak, new_text: '"$file" "${file}.bak"'}}
    - {tool: run_command, args: {command: sh test.sh}}
