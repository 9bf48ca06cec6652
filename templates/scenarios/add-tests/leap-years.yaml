description: Write tests that fail when any one rule is broken
repo:
  files:
    years.py: |
      def is_leap(year):
          return year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    README.md: |
      Tests are `test_*.py` files at the root. Run them with `python3 -m unittest`.
action: builtin/add-tests
args: {path: years.py}
checks: python3 -m unittest -q
expect:
  changed: test_*.py
  only_changed: test_*.py
hidden:
  checks:
    - sed -i.old 's/year % 100 != 0/True/' years.py && ! python3 -m unittest -q
    - sed -i.old 's/year % 400 == 0/False/' years.py && ! python3 -m unittest -q
golden:
  source: model-written
  calls:
    - tool: write_file
      args:
        path: test_years.py
        content: |
          import unittest

          from years import is_leap


          class LeapYears(unittest.TestCase):
              def test_each_rule(self):
                  self.assertEqual([is_leap(year) for year in (2023, 2024, 1900, 2000)], [False, True, False, True])
    - {tool: run_command, args: {command: python3 -m unittest -q}}
