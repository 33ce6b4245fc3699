"""Writes docs/commands.md from the commands' own help. `make docs` runs it."""

import click

from salicache.cli import cli as salicache
from sweetspot.cli import cli as sweetspot

_HEAD = """# Commands

This page holds the help of every command, and `make docs` writes it. Commands that print figures take `--json`.
Bad input ends a command with one message and exit status 2.
"""


def _sections(command, name, parent=None):
    context = click.Context(
        command, parent, name, terminal_width=120, max_content_width=120, **command.context_settings
    )
    if not isinstance(command, click.Group):
        lines = [line.rstrip() for line in command.get_help(context).splitlines() if "Show this message" not in line]
        yield f"\n## {context.command_path}\n\n```\n" + "\n".join(lines) + "\n```\n"
        return
    for each in command.list_commands(context):
        yield from _sections(command.get_command(context, each), each, context)


def page():
    return "".join([_HEAD, *_sections(sweetspot, "sweetspot"), *_sections(salicache, "salicache")])


if __name__ == "__main__":
    print(page(), end="")
