description: Test a function's boundary condition and error path
repo:
  files:
    stock.py: |
      def take(stock, item, count):
          if count > stock.get(item, 0):
              raise ValueError(f"not enough {item}")
          stock[item] -= count
    README.md: |
      Tests are `test_*.py` files at the root. Run them with `python3 -m unittest`.
action: builtin/add-tests
args: {path: stock.py}
checks: python3 -m unittest -q
expect:
  changed: test_*.py
  only_changed: test_*.py
hidden:
  checks:
    - sed -i.old 's/count > /count >= /' stock.py && ! python3 -m unittest -q
    - sed -i.old 's/raise /return /' stock.py && ! python3 -m unittest -q
golden:
  source: model-written
  calls:
    - tool: write_file
      args:
        path: test_stock.py
        content: |
          import unittest

          from stock import take


          class Take(unittest.TestCase):
              def test_the_last_can_be_taken_but_no_more(self):
                  stock = {"nails": 2}
                  take(stock, "nails", 2)
                  self.assertRaises(ValueError, take, stock, "nails", 1)
                  self.assertEqual(stock, {"nails": 0})
    - {tool: run_command, args: {command: python3 -m unittest -q}}
