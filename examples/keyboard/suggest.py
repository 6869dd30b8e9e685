"""The app's side: suggests words as you type, with no torch. Piped text gets the suggestions for each of its lines."""

import contextlib
import curses
import itertools
import re
import sys

import numpy as np
from tokens import SPECIAL, WINDOW, encode, split

from shrinkship_bridge import Bridge, Model

HELP = "Tab takes the marked word, arrows move the mark, Enter clears, Ctrl-C quits."
UNFINISHED = re.compile(r"[\w'\N{RIGHT SINGLE QUOTATION MARK}]*$")


class Keyboard:
    def __init__(self, model: Model) -> None:
        self.model = model
        # Not splitlines(), which also splits a word at U+0085 and the like, and so renumbers all that follow it.
        text = model.assets["vocabulary.txt"].read_bytes().decode("utf-8-sig")
        self.words = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
        self.numbers = {word: number for number, word in enumerate(self.words)}

    def suggest(self, text: str) -> list[str]:
        """The three likeliest words that start as the unfinished one does."""
        before = UNFINISHED.sub("", text)
        start = "".join(split(text[len(before) :]))
        sentence = re.split(r"[.!?]", before)[-1]
        [[scores]] = self.model.run(np.array([encode(split(sentence), self.numbers)[-WINDOW:]]))
        ranked = (self.words[number] for number in np.argsort(-scores) if number >= len(SPECIAL))
        return list(itertools.islice((word for word in ranked if word.startswith(start)), 3))


def edit(screen: curses.window, keyboard: Keyboard) -> None:
    text, mark = "", 0
    while True:
        words = keyboard.suggest(text)
        draw(screen, text, words, mark)
        key = screen.get_wch()
        if key in (curses.KEY_LEFT, curses.KEY_RIGHT):
            mark = (mark + (1 if key == curses.KEY_RIGHT else -1)) % max(len(words), 1)
            continue
        if key == "\t" and words:
            keyboard.model.record_outcome("accepted", True)
            text = f"{UNFINISHED.sub('', text)}{words[mark]} "
        elif key in (curses.KEY_BACKSPACE, "\x7f", "\b"):
            text = text[:-1]
        elif key == "\n":
            text = ""
        elif isinstance(key, str) and key.isprintable():
            if UNFINISHED.sub("", text) != text and not UNFINISHED.match(key):  # a word was typed to its end
                keyboard.model.record_outcome("accepted", False)
            text += key
        mark = 0


def draw(screen: curses.window, text: str, words: list[str], mark: int) -> None:
    screen.erase()
    width = screen.getmaxyx()[1]
    with contextlib.suppress(curses.error):  # the window is too small
        screen.addnstr(0, 0, HELP, width, curses.A_DIM)
        screen.move(4, 1)
        for place, word in enumerate(words):
            screen.addstr(f" {word} ", curses.A_REVERSE if place == mark else curses.A_NORMAL)
        screen.addstr(2, 0, f"> {text[3 - width :]}")


def main() -> None:
    with Bridge.from_config("device.json", cache_dir="models").model("keyboard", max_p95_ms=20) as model:
        update = model.update()  # offline this fails quietly, and the model that is already here runs
        if update.status == "pending":
            model.reload()
        if not model.ready:
            sys.exit(f"There is no model yet: {update.reason}")
        keyboard = Keyboard(model)
        if sys.stdin.isatty():
            with contextlib.suppress(KeyboardInterrupt):
                curses.wrapper(edit, keyboard)
        else:
            for line in sys.stdin:
                print(*keyboard.suggest(line.rstrip("\r\n")))


if __name__ == "__main__":
    main()
