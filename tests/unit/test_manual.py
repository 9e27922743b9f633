"""The manual agrees with the code, its links lead somewhere, and it stays short."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click

from warpproxy.cli import warpproxy

CHECKOUT = Path(__file__).parents[2]
MANUAL = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Those that stay in the checkout."""
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def leads_somewhere(link, start):
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_reference_is_current():
    program = "from scripts.reference import render; print(render(), end='')"
    made = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", program], cwd=CHECKOUT, capture_output=True
    )
    assert made.returncode == 0, made.stderr.decode()
    is_current = made.stdout == (CHECKOUT / "docs/reference.md").read_bytes()
    assert is_current, "docs/reference.md is stale: run `python -m scripts.reference`"


def test_every_link_and_anchor_exists():
    pages = {*MANUAL, *CHECKOUT.glob("*.md")}
    found = [(link, page) for page in sorted(pages) for link in links(page)]
    assert len(found) > len(pages)
    assert [f"{page.name}: {link}" for link, page in found if not leads_somewhere(link, page)] == []


def test_the_readme_links_to_every_page():
    readme, *pages = MANUAL
    assert {f"docs/{page.name}" for page in pages} - set(links(readme)) == set()


def test_the_pages_that_the_source_names_exist():
    sources = [
        file
        for folder in ("bench", "deploy", "ext", "scripts", "warpproxy")
        for file in (CHECKOUT / folder).rglob("*")
        if file.is_file() and file.suffix not in (".o", ".pyc", ".so")
    ]
    named = {
        (link, str(file.relative_to(CHECKOUT)))
        for file in sources
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text("utf-8", "replace"))
    }
    assert named
    assert [each for each in named if not leads_somewhere(each[0], MANUAL[0])] == []


def test_the_commands_that_it_shows_have_only_real_flags():
    shown = [
        shlex.split(line, comments=True)
        for page in MANUAL
        for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.S)
        for line in re.findall(r"^(?:sudo )?warpproxy (.*)", block.replace("\\\n", ""), re.M)
    ]
    assert shown
    for name, *arguments in shown:
        command = warpproxy.get_command(click.Context(warpproxy), name)
        assert command, name
        command.make_parser(click.Context(command)).parse_args(arguments)


def test_the_manual_is_short():
    words = {page.name: len(page.read_text("utf-8").split()) for page in MANUAL}
    assert sum(words.values()) <= 20_000, words
