"""Read ban lists as they are published, and find their entries in a text."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..data import open_text
from ..errors import UserError, error_context
from .loops import find_loops

# Thai, Lao, Myanmar, Khmer, Japanese and Chinese have no spaces, so each character is a word.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
LETTER = rf"[^\W_{UNSPACED}]"
WORD = re.compile(rf"{LETTER}+(?=n['’]t\b)|n['’]t\b|{LETTER}+|\S", re.IGNORECASE)
# Published n-grams leave these out, and commas and quotes too.
STOP_WORDS = re.compile(
    "a|an|the|this|that|these|those|some|any|all|each|both|few|more|most|other|such|no|own|same|"
    "i|me|my|we|us|our|you|your|he|him|his|she|her|it|its|they|them|their|[a-z]+sel(f|ves)|"
    "who|whom|which|what|when|where|why|how|am|is|are|was|were|be|been|being|have|has|had|"
    "do|does|did|can|will|should|n't|s|d|ll|m|re|ve|not|and|but|or|nor|if|as|so|than|then|"
    "because|while|until|of|to|in|into|on|at|by|for|from|with|about|above|below|over|under|"
    "up|down|out|off|through|between|against|before|after|during|again|once|here|there|now|"
    "just|only|too|very|[,'\"“”-]"
)
MAX_GAP = 3  # stop words in a row that a phrase may skip
# What marks a regular expression: an escape, (?, [Tt]he, a {count}, .* or .+, a|b, or colou?r.
# "[your name]", "<|im_end|>" and "why?" are plain text.
REGEX_SYNTAX = re.compile(
    r"\\.|\(\?|\w\[.+\]|\[.+\][\w*+?{]|\{\d|\.[*+]|[^<]\|[^>]|\w[?+]\w|\)[?+]|s\? [a-z]"
)
# What surrounds an entry: a bullet before it; a comment, or weights (but not 10,000) after it.
DECORATION = re.compile(r'^[-*•] +| +# .*|(?!(?<=\d),\d{3}\b)( *[,;\t] *"?-?\d[\d.eE+-]*"?)+[,;]*$')
QUOTED, TWO_WORDS = re.compile(r'".+"[,;]?'), re.compile(r"\w+\W ?\w+")


class Hit(NamedTuple):
    start: int  # the character whose token is rejected
    end: int
    text: str


def fold(text: str) -> str:
    return " ".join(text.lower().replace("’", "'").split())


def split_words(text: str) -> tuple[str, ...]:
    """In lower case. A punctuation mark is a word too."""
    return tuple(WORD.findall(fold(text)))


def json_entries(text: str) -> Iterator[tuple[str, str]]:
    with error_context("not valid JSON", ValueError):
        items = json.loads(text)
    items = [list(pair) for pair in items.items()] if isinstance(items, dict) else items
    for number, item in enumerate(items if isinstance(items, list) else [None], 1):
        phrase, *weights = item if isinstance(item, list) and item else [item]
        if not isinstance(phrase, str) or not all(isinstance(w, int | float) for w in weights):
            raise UserError(f'entry {number} must be "a phrase" or ["a phrase", weight]')
        yield f"entry {number}", phrase


def is_comma_separated(lines: list[str], comma: str) -> bool:
    """If only some lines have commas, those belong to phrases, such as `maybe, just maybe`."""
    if len(lines) == 1:
        return lines[0].count(comma) > 1 or bool(TWO_WORDS.fullmatch(lines[0]))
    every_line_has_one = all(comma in line for line in lines)
    return every_line_has_one or all(line.endswith(comma) for line in lines[:-1])


def line_entries(text: str, is_table: bool) -> Iterator[tuple[str, str]]:
    lines = [DECORATION.sub("", line.strip()) for line in text.splitlines()]
    comma = max(",;\t，、", key="".join(lines).count)
    has_cells = is_table or is_comma_separated(list(filter(None, lines)), comma)
    for number, line in enumerate(lines, 1):
        cells = [line]
        if QUOTED.fullmatch(line) or (has_cells and not REGEX_SYNTAX.search(line)):
            cells = next(csv.reader([line], delimiter=comma, skipinitialspace=True))
        yield from ((f"line {number}", cell) for cell in cells)


def read_ban_list(path: Path) -> list[str]:
    """The entries of a JSON list, of a file with one a line, or of a line of commas."""
    with open_text(path) as file:
        text = unicodedata.normalize("NFC", file.read())
    is_json = path.suffix.lower() == ".json" or re.match(r'\s*[\[{]\s*["\[{]', text)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    with error_context(str(path), csv.Error):
        entries = list(json_entries(text) if is_json else line_entries(text, is_table))
        for where, entry in entries:
            if REGEX_SYNTAX.search(entry):
                with error_context(f"{where}: fix the regular expression {entry}", re.error):
                    re.compile(entry)
    if not any(entry.strip() for _, entry in entries):
        raise UserError(f"{path} is empty; give one word or phrase a line")
    return [entry for _, entry in entries if entry.strip()]


class Ban:
    """Phrases are looked up word by word, so a long list costs little more than a short one."""

    def __init__(self, entries: list[str], loops: bool = False) -> None:
        self.loops = loops
        self.patterns = [re.compile(entry) for entry in entries if REGEX_SYNTAX.search(entry)]
        self.phrases = {split_words(e): fold(e) for e in entries if not REGEX_SYNTAX.search(e)}
        self.prefixes = {words[:n] for words in self.phrases for n in range(1, len(words) + 1)}

    def __str__(self) -> str:
        """How the entries were understood."""
        kinds = {"phrases": list(self.phrases.values())}
        kinds["regular expressions"] = [pattern.pattern for pattern in self.patterns]
        parts = [
            f"{len(found):,} {kind}, such as {found[:3]}" for kind, found in kinds.items() if found
        ]
        return "; ".join(parts + ["loops"] if self.loops else parts)

    def __call__(self, text: str) -> list[Hit]:
        """The hits, in order. Of two that overlap, the earlier counts, and then the longer."""
        matches = list(WORD.finditer(text))
        words = [fold(match[0]) for match in matches]
        hits = [Hit(*m.span(), p.pattern) for p in self.patterns for m in p.finditer(text) if m[0]]
        if self.loops:
            hits += [Hit(start, end, fold(text[start:end])) for start, end in find_loops(text)]
        for first in range(len(words)):
            for last, phrase in self.phrases_at(words, first):
                hits.append(Hit(matches[first].start(), matches[last].end(), phrase))
        kept: list[Hit] = []
        for hit in sorted(hits, key=lambda hit: (hit.start, -hit.end)):
            if not kept or hit.start >= kept[-1].end:
                kept.append(hit)
        return kept

    def phrases_at(self, words: list[str], first: int) -> Iterator[tuple[int, str]]:
        """Each phrase that starts here, after the place of its last word."""
        content: tuple[str, ...] = ()  # "took a deep breath" is also "took deep breath"
        gap = MAX_GAP  # so that a stop word cannot begin such a phrase
        for last in range(first, len(words)):
            exact = tuple(words[first : last + 1])
            if STOP_WORDS.fullmatch(words[last]):
                gap += 1
            elif gap <= MAX_GAP:
                content, gap = (*content, words[last]), 0
                if content in self.phrases:
                    yield last, self.phrases[content]
            if exact in self.phrases:
                yield last, self.phrases[exact]
            if exact not in self.prefixes and (content not in self.prefixes or gap > MAX_GAP):
                break

    def first_tokens(self, tokenizer: Any) -> set[int]:
        """The first token of each banned word, such as " bust", unless it is a stop word."""
        words = [phrase for words, phrase in self.phrases.items() if len(words) == 1]
        spellings = words + [word.title() for word in words]
        spellings += [" " + text for text in spellings]
        firsts = {tokenizer.encode(text, add_special_tokens=False)[0] for text in spellings}
        return {t for t in firsts if not STOP_WORDS.fullmatch(fold(tokenizer.decode([t])))}
