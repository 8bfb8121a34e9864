import unittest

from slug import slug


class Slug(unittest.TestCase):
    def test_spaces(self) -> None:
        self.assertEqual(slug("best of n"), "best-of-n")

    def test_case(self) -> None:
        self.assertEqual(slug("Best Of N"), "best-of-n")

    def test_punctuation(self) -> None:
        self.assertEqual(slug("best,  of n!"), "best-of-n")
