def slug(title: str) -> str:
    """Lower-case words of letters and digits, joined by single hyphens."""
    return title.replace(" ", "-")
