"""Markdown tables."""


def header(*names: str) -> list[str]:
    return [row(*names), row(*["---"] * len(names))]


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"
