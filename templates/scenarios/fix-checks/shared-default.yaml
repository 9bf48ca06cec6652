description: Find a mutable default argument in a module that the failing test imports indirectly
repo:
  files:
    tags.py: |
      def with_tag(tag, tags=[]):
          tags.append(tag)
          return tags
    posts.py: |
      from tags import with_tag


      def draft(title):
          return {"title": title, "tags": with_tag("draft")}
    test_posts.py: |
      import unittest

      from posts import draft


      class Drafts(unittest.TestCase):
          def test_each_has_one_tag(self):
              draft("First")
              self.assertEqual(draft("Second")["tags"], ["draft"])
action: builtin/fix-checks
args: {symptom: The second draft has its tag twice.}
checks: python3 -m unittest -q
expect:
  changed: tags.py
  report: (?i)default
hidden:
  checks: python3 -c "from tags import with_tag as t; t('a'); assert t('b') == ['b'] and t('b', ['a']) == ['a', 'b']"
golden:
  source: model-written
  calls:
    - tool: write_file
      args:
        path: tags.py
        content: |
          def with_tag(tag, tags=None):
              tags = [] if tags is None else tags
              tags.append(tag)
              return tags
    - {tool: run_command, args: {command: python3 -m unittest -q}}
    - tool: report
      args: {status: done, summary: All calls of with_tag shared one default list., evidence: [The test passes]}
