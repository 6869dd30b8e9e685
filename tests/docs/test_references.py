"""What the pages name exists (links, anchors, commands, options, paths, Python names), as do pages cited in code."""

import pkgutil
import re
import shlex
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import click
import pytest

import shrinkship as ss
from shrinkship.cli import main
from tests.docs.pages import PAGES, ROOT, shell_lines, tokens

each_page = pytest.mark.parametrize("page", PAGES)
FOLDERS = ("benchmarks", "deploy", "examples", "mobile_bridge", "model_registry", "sdk_python", "server", "tests")


def source_files():
    """Code and configuration, less Maven's output and the released bridges, which cite the docs of their own time."""
    yield from (ROOT / "Makefile", ROOT / "pyproject.toml", ROOT / "deploy/Dockerfile")
    left_out = (ROOT / "mobile_bridge/android/target", ROOT / "tests/formats")
    suffixes = {".py", ".kt", ".java", ".xml", ".yaml", ".toml", ".conf", ".mk", ".sh", ".html"}
    for folder in FOLDERS:
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in suffixes and not any(map(path.is_relative_to, left_out)):
                yield path


def anchors(page):
    """As GitHub makes them."""
    titles = (title.content for mark, title in pairwise(tokens(page)) if mark.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def code_of(page):
    for each in tokens(page):
        if each.type == "code_inline":
            yield each.content
        elif each.type in ("fence", "code_block"):
            yield from shell_lines(each)


def options_of(command):
    return {name for each in command.get_params(click.Context(command)) for name in (*each.opts, *each.secondary_opts)}


def commands_in(group):
    for name, command in group.commands.items():
        yield name, command
        if isinstance(command, click.Group):
            yield from ((f"{name} {inner}", each) for inner, each in commands_in(command))


def unknown_words(words):
    """Of the words after `shrinkship`, those that should be a command or one of its options, and are not."""
    command = main
    for word in words:
        if word in ("|", ">", "&&", ";"):
            return
        if re.match("--?[a-z]", word) and (option := word.partition("=")[0]) not in options_of(command):
            yield option
        elif isinstance(command, click.Group) and re.fullmatch("[a-z][a-z-]*", word):
            if word not in command.commands:
                yield word
                return
            command = command.commands[word]


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for each in tokens(page):
        link = urlsplit(each.attrs.get("href") or each.attrs.get("src") or "")
        if each.type in ("link_open", "image") and not link.scheme:
            target = (ROOT / page).parent / unquote(link.path) if link.path else ROOT / page
            if not target.exists() or (link.fragment and unquote(link.fragment) not in anchors(target)):
                broken.append(link.geturl())
    assert broken == []


@each_page
def test_commands_and_their_options_exist(page):
    unknown = []
    for code in code_of(page):
        code = re.sub(r"[][]", "", code)
        if typed := re.search(r"(?:^|&& |\| |=\S+ |bin/)shrinkship (.+)", code):
            unknown += unknown_words(shlex.split(typed[1], comments=True))
        elif re.match(r"\S+ .*--[a-z]", code) and code.split()[0] in main.commands:  # such as `rollout --force`
            unknown += unknown_words(code.split())
    assert unknown == []


@each_page
def test_an_option_that_stands_alone_belongs_to_some_command_or_script(page):
    known = options_of(main).union(*(options_of(each) for _, each in commands_in(main)))
    known.update(word for code in code_of(page) if code.startswith("pip ") for word in code.split())
    scripts = [path for folder in ("benchmarks", "examples", "tests") for path in (ROOT / folder).rglob("*.py")]
    alone = {found[0] for code in code_of(page) if (found := re.match(r"--[a-z][\w-]*", code))} - known
    elsewhere = {name for path in scripts if alone for name in alone if f'"{name}' in path.read_text("utf-8")}
    assert alone - elsewhere == set()


@each_page
def test_python_names_exist(page):
    code = "\n".join(code_of(page))
    assert set(re.findall(r"(?<![\w./])ss\.(\w+)", code)) - set(dir(ss)) == set()
    assert set(re.findall(r"(?<![\w./])client\.(\w+)\(", code)) - set(dir(ss.Client)) == set()


@each_page
def test_modules_and_paths_exist(page):
    inline = [each.content for each in tokens(page) if each.type == "code_inline"]
    paths = [code for code in inline if re.fullmatch(rf"({'|'.join(FOLDERS)})/[\w./-]*", code)]
    assert [path for path in paths if not (ROOT / path).exists()] == []
    code = "\n".join(code_of(page))
    names = re.findall(r"(?:^|from )(shrinkship(?:_bridge|_registry|_server)?\.(?!env)[\w.]+)", code, re.MULTILINE)
    for name in names:
        pkgutil.resolve_name(name)
    scripts = [ROOT / "benchmarks" / name for name in re.findall(r"\bbenchmarks\.(\w+)", code)]
    assert [path.name for path in scripts if not (path.is_dir() or path.with_suffix(".py").exists())] == []


def test_pages_that_source_files_cite_exist():
    cited = {
        (page, str(path.relative_to(ROOT)))
        for path in source_files()
        for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text("utf-8", errors="ignore"))
    }
    assert ("docs/guides/android.md", "mobile_bridge/android/pom.xml") in cited
    assert [(page, path) for page, path in sorted(cited) if not (ROOT / page).is_file()] == []


def test_every_folder_of_the_manual_is_checked():
    folders = {page.rpartition("/")[0] for page in PAGES}
    assert folders >= {"docs", "docs/guides", "docs/reference", "docs/measurements"}


def test_every_command_is_in_the_docs():
    code = "\n".join(each for page in PAGES for each in code_of(page))
    names = [name for name, command in commands_in(main) if not isinstance(command, click.Group)]
    assert [name for name in names if not re.search(rf"(^|shrinkship ){name}\b", code, re.MULTILINE)] == []


def test_the_readme_or_the_index_of_measurements_links_to_every_page_of_the_manual():
    linked = {
        ((ROOT / index).parent / urlsplit(each.attrs["href"]).path).resolve()
        for index in ("README.md", "docs/measurements/README.md")
        for each in tokens(index)
        if each.type == "link_open"
    }
    assert [page for page in PAGES if page.startswith("docs/") and (ROOT / page).resolve() not in linked] == []


def test_a_wrong_command_or_option_would_be_found():
    assert list(unknown_words(["tiers", "edit", "digits", "--add", "--colour=red"])) == ["--colour"]
    assert list(unknown_words(["tiers", "paint", "digits"])) == ["paint"]
