"""What the sessions of every adapter have in common."""

import os
from collections.abc import Mapping
from typing import Any, cast

from ..models import SessionOptions

IDLE_TIMEOUT_SECONDS = 600
# A label's value may have 1024 bytes, and a character up to four.
_LABEL_CHARACTERS = 256


def session_options(
    framework: str, labels: Mapping[str, object], idle_timeout_seconds: int = IDLE_TIMEOUT_SECONDS
) -> SessionOptions:
    """For a session that says whose it is, and that lives as long as this process holds it.

    `ISOEXEC_LABELS`, as in `job=nightly,team=evals`, adds labels and wins over those given.
    """
    known = {key: str(value)[:_LABEL_CHARACTERS] for key, value in labels.items() if value is not None}
    return {
        "labels": {"framework": framework, **known, **_labels_from_environment()},
        "idle_timeout_seconds": idle_timeout_seconds,
        "keepalive": idle_timeout_seconds > 0,
    }


def overridden_options(
    framework: str, labels: Mapping[str, object], chosen: Mapping[str, Any]
) -> SessionOptions:
    """`session_options`, with what the user has `chosen` in place of its fields and beside its labels."""
    idle_timeout_seconds = chosen.get("idle_timeout_seconds", IDLE_TIMEOUT_SECONDS)
    options = session_options(framework, {**labels, **chosen.get("labels", {})}, idle_timeout_seconds)
    return cast(SessionOptions, {**options, **chosen, "labels": options["labels"]})


def _labels_from_environment() -> dict[str, str]:
    labels = {}
    for entry in filter(str.strip, os.environ.get("ISOEXEC_LABELS", "").split(",")):
        key, equals, value = entry.partition("=")
        if not equals:
            raise ValueError(f"ISOEXEC_LABELS has {entry!r} where KEY=VALUE should be")
        labels[key.strip()] = value.strip()
    return labels
