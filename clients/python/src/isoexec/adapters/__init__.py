"""Sandboxes for agent frameworks. Each module needs its extra, as in `pip install 'isoexec[harbor]'`."""
