"""The recipes run as they are printed, and print what their comments say."""

import re
import subprocess
import sys

from gateway_process import REPOSITORY


def test_the_recipes(client, debian_with_python, tmp_path):
    client.images.tag(debian_with_python, "python:3.12")
    page = (REPOSITORY / "docs/recipes.md").read_text()
    program = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    promised = re.findall(r"print\(.*  # (.*)", program)
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.splitlines() == [line for comment in promised for line in comment.split(" and ")]
