"""The recipes run as they are printed, and print what their comments say."""

import re
import subprocess
import sys

from recipes import blocks

pytest_plugins = ["recipes"]


def test_the_recipes(python_image, home):
    program = "\n".join(blocks("recipes.md", "python"))
    promised = re.findall(r"print\(.*  # (.*)", program)
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.splitlines() == [line for comment in promised for line in comment.split(" and ")]
