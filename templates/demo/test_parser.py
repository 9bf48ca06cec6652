import unittest

from numbers_parser import parse


class ParserTest(unittest.TestCase):
    def test_numbers(self):
        self.assertEqual(parse("[1, 2, 3]"), [1, 2, 3])

    def test_empty(self):
        self.assertEqual(parse("[]"), [])

    def test_trailing_comma(self):
        self.assertEqual(parse("[1, 2,]"), [1, 2])
