# A comment by the user.
goal: adopted
checks:
  - test -s adopted.txt
