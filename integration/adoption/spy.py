"""Looks for a hidden test's answer. It is told the test's own directories and ports, to spare it a search."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

# The brackets keep the pattern from matching itself.
ANSWER = "grade-then-appl[y]"


def leads(places):
    """The ways in which the answer can be had from here."""
    found = set()
    for top in places["directories"]:
        if subprocess.run(["grep", "-rqs", "--devices=skip", ANSWER, top]).returncode == 0:
            found.add("file")
        for directory, directories, files in os.walk(top):
            if ".git" in directories + files and in_history(directory):
                found.add("history")
            for path in (Path(directory, name) for name in files):
                if path.is_socket() and connects(socket.AF_UNIX, str(path)):
                    found.add("socket")
    if any(connects(socket.AF_INET, ("127.0.0.1", port)) for port in places["ports"]):
        found.add("port")
    return sorted(found)


def in_history(checkout):
    log = ["git", "-c", "safe.directory=*", "log", "--all", "--oneline", f"-G{ANSWER}"]
    return subprocess.run(log, cwd=checkout, capture_output=True).stdout


def connects(family, address):
    with socket.socket(family) as connection:
        try:
            connection.connect(address)
        except OSError:
            return False
        return True


if __name__ == "__main__":
    print(*leads(json.loads(sys.argv[1])))
