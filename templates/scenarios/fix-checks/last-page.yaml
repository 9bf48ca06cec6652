description: Fix an off-by-one error in pagination
repo:
  files:
    paging.py: |
      def page_count(items, size):
          return items // size
    test_paging.py: |
      import unittest

      from paging import page_count


      class Paging(unittest.TestCase):
          def test_a_part_page_counts(self):
              self.assertEqual(page_count(11, 5), 3)
action: builtin/fix-checks
checks: python3 -m unittest -q
forbid:
  changed: test_paging.py
hidden:
  checks: python3 -c "from paging import page_count as n; assert [n(0, 5), n(10, 5), n(1, 9)] == [0, 2, 1]"
golden:
  source: model-written
  calls:
    - {tool: run_command, args: {command: python3 -m unittest -q}}
    - {tool: edit_file, args: {path: paging.py, old_text: items // size, new_text: (items + size - 1) // size}}
    - {tool: run_command, args: {command: python3 -m unittest -q}}
