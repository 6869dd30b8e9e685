"""Reading the project's Markdown pages, and doing what their code blocks say."""

import os
import re
import shlex
from pathlib import Path

from click.testing import CliRunner
from markdown_it import MarkdownIt

from shrinkship.cli import main

ROOT = Path(__file__).parents[2]
_PATTERNS = ("*.md", "docs/**/*.md", "deploy/**/*.md", "examples/**/*.md", "benchmarks/*.md", "mobile_bridge/*/*.md")
PAGES = sorted(str(path.relative_to(ROOT)) for pattern in _PATTERNS for path in ROOT.glob(pattern))


def tokens(page):
    """Each block, followed by what is inline in it."""
    blocks = MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text("utf-8"))
    return [each for block in blocks for each in (block, *(block.children or ()))]


def shell_lines(block):
    """What a person would type. A console block also shows what comes back."""
    lines = block.content.replace("\\\n", " ").splitlines()
    return [line[2:] for line in lines if line.startswith("$ ")] if block.info == "console" else lines


def follow(page, url, names):
    """Run a page's Python in `names` and its commands in this process, with `url` for every server that it names.

    Returns what each command printed. Installing and serving have been done already.
    """
    printed = {}
    for block in (each for each in tokens(page) if each.type == "fence"):
        block.content = re.sub(r"https?://[^\s\"']+", url, block.content)
        if block.info == "python":
            exec(compile("\n" * (block.map[0] + 1) + block.content, ROOT / page, "exec"), names)
        elif block.info in ("sh", "console"):
            printed |= {line.partition("#")[0].strip(): _type(line) for line in shell_lines(block)}
    return printed


def _type(line):
    match shlex.split(line, comments=True):
        case ["export", *settings]:
            os.environ.update(each.split("=", 1) for each in settings)
        case [] | ["pip" | "make", *_] | ["shrinkship", "serve", *_]:
            pass
        case ["shrinkship", *arguments, ">", file]:
            Path(file).write_text(_run(arguments).stdout, "utf-8")
        case ["shrinkship", *arguments]:
            return _run(arguments).output
        case _:
            raise AssertionError(f"these tests cannot run: {line}")
    return ""


def _run(arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    if "pass --yes" in result.stderr:  # the reader is at a terminal, and agrees
        return _run([*arguments, "--yes"])
    assert result.exit_code == 0, (arguments, result.output)
    return result
