"""Renders chats with a model's template, in Jinja2's sandbox and with the settings of transformers.

Standard input is JSON Lines: first {"templates": {name: source}, "variables": {...}}, then each chat's arguments of
apply_chat_template. Standard output has one JSON string for each chat.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

TIMEOUT_SECONDS = 10
MAX_MEMORY_BYTES = 4 << 30


class GenerationTag(Extension):
    """{% generation %} marks assistant tokens for training, and renders as its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line_number)


def raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


def raise_timeout(*_: object) -> NoReturn:
    raise TimeoutError(f"rendering took more than {TIMEOUT_SECONDS} s")


def format_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Serialize `value`. Unlike Jinja2's tojson filter, preserve key order and do not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@cache
def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = format_json
    environment.globals.update(raise_exception=raise_template_error, strftime_now=datetime.now().strftime)
    return environment.from_string(source)


def render_chat(templates: dict[str, str], arguments: dict[str, Any]) -> str:
    template_name = "tool_use" if arguments["tools"] is not None and "tool_use" in templates else "default"
    if template_name not in templates:
        raise TemplateError(f"none of the templates {sorted(templates)} is named default")
    template = compile_template(templates[template_name])
    try:
        return template.render(arguments)
    except TypeError:
        # A message with tool calls may have null content, which fails in templates that concatenate strings.
        messages = [message | {"content": message.get("content") or ""} for message in arguments["messages"]]
        return template.render(arguments | {"messages": messages})


def main() -> None:
    if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] <= MAX_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGALRM, raise_timeout)
    config = json.loads(sys.stdin.buffer.readline())
    defaults = config["variables"] | {"tools": None, "documents": None, "add_generation_prompt": False}
    for chat_number, line in enumerate(sys.stdin.buffer, start=1):
        signal.alarm(TIMEOUT_SECONDS)
        try:
            print(json.dumps(render_chat(config["templates"], defaults | json.loads(line)), ensure_ascii=False))
        except Exception as error:
            sys.exit(f"chat {chat_number}: {type(error).__name__}: {error}")
    signal.alarm(0)


if __name__ == "__main__":
    main()
