"""The reference in docs/configuration.md. To rewrite it: python -m tests.unit.config.reference"""

from pathlib import Path

from cri_shim.config import reload, schema, serialization

PAGE = Path(__file__).parents[3] / "docs/configuration.md"
HEADING = "## Reference\n"


def render_page():
    return (
        PAGE.read_text().partition(HEADING)[0]
        + HEADING
        + "".join(map(render_section, schema.list_tables()))
    )


def render_section(table):
    title = f"`{table.header}`" if table.header else "Top level"
    lines = ["", f"### {title}", "", *([table.description, ""] if table.description else [])]
    lines += ["| Key | Default | SIGHUP | Meaning |", "|---|---|---|---|"]
    return "\n".join([*lines, *(render_row(table, key) for key in table.keys), ""])


def render_row(table, key):
    default = "required" if key.is_required else "unset"
    if key.default not in (None, {}):
        default = f"`{serialization.format_assignment(key.name, key.default).partition(' = ')[2]}`"
    is_reloadable = reload.is_reloadable(f"{table.header.strip('[]')}.{key.name}".lstrip("."))
    choices = f" Choices: `{'`, `'.join(key.choices)}`." if key.choices else ""
    description = key.description.replace("*", r"\*") + choices
    return f"| `{key.name}` | {default} | {'yes' if is_reloadable else 'no'} | {description} |"


if __name__ == "__main__":
    PAGE.write_text(render_page())
