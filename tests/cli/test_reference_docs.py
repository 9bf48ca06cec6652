import re
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import click
from pydantic import BaseModel

from cleveragents.cli.main import cli
from cleveragents.plans.record import PlanRecord

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_reference_matches_generator_output():
    generated = subprocess.check_output([sys.executable, ROOT / "docs/generate.py"], text=True)
    assert (ROOT / "docs/reference.md").read_text() == generated, "run `make docs`"


def test_manual_links_resolve():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {file}#{anchor}"


def test_manual_commands_and_options_parse():
    lines = [
        line for page in PAGES for line in re.findall(r"^ *cleveragents (.*[^\\])$", page.read_text(), re.MULTILINE)
    ]
    assert len(lines) > 50
    for line in lines:
        args, command = shlex.split(re.split(" [<|>] ", line)[0], comments=True), cli
        while isinstance(command, click.Group) and not args[0].startswith("-"):
            command = command.commands[args.pop(0)]
        command.make_parser(click.Context(command)).parse_args(args)


def iter_field_names(annotation):
    """Yield the model field names in `annotation`, recursively. Skip definitions, which the reference documents."""
    if (
        isinstance(annotation, type)
        and issubclass(annotation, BaseModel)
        and "definitions" not in annotation.__module__
    ):
        for name, field in annotation.model_fields.items():
            yield name
            yield from iter_field_names(field.annotation)
    for type_argument in typing.get_args(annotation):
        yield from iter_field_names(type_argument)


def test_plan_file_page_lists_exactly_the_record_keys():
    page, keys = (ROOT / "docs/plan-file.md").read_text(), set(iter_field_names(PlanRecord))
    assert keys <= set(re.findall(r"`(\w+)`", page))
    assert set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", page, re.MULTILINE)))) <= keys
