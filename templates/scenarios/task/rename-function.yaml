description: Rename a function everywhere, including a getattr lookup, without changing a similar name
repo:
  files:
    prices.py: |
      def calc(net):
          return round(net * 1.2, 2)


      def calc_discount(net):
          return net * 0.9
    cart.py: |
      import prices

      STEPS = ["calc_discount", "calc"]


      def total(net):
          for step in STEPS:
              net = getattr(prices, step)(net)
          return net
args:
  goal: Rename prices.calc to with_tax, with no alias for the old name.
checks: python3 -c "from prices import with_tax"
forbid:
  content: {prices.py: '\bcalc\b'}
hidden:
  checks: python3 -c "import cart, prices; assert cart.total(100) == 108 and prices.calc_discount(10) == 9"
golden:
  source: model-written
  calls:
    - {tool: search_files, args: {pattern: calc}}
    - {tool: edit_file, args: {path: prices.py, old_text: "def calc(", new_text: "def with_tax("}}
    - {tool: edit_file, args: {path: cart.py, old_text: '"calc"', new_text: '"with_tax"'}}
