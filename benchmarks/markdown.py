"""Tables in Markdown."""


def table(head, rows, aligned="--:"):
    lines = [head, ["---", *[aligned] * (len(head) - 1)], *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
