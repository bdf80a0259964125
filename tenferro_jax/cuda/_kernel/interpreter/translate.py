"""Rewriting what macros cannot, in preprocessed source: `__shared__` variables and inline PTX.

runtime/checked.h defines what they become. Every line keeps its number.
"""

import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""R"(?P<delimiter>[^\s()\\]*)\(.*?\)(?P=delimiter)"
    | ^[ \t]*\#[^\n]*
    | "(?:\\.|[^"\\\n])*"
    | \d[\w.']*
    | '(?:\\.|[^'\\\n])*'
    | \w+ | \n | [ \t]+ | .""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
_ASM = {"asm", "__asm", "__asm__"}
_ASM_QUALIFIERS = {"volatile", "__volatile", "__volatile__"}
_STORAGE = {"__shared__", "static", "extern"}
_ATTRIBUTES = {"__attribute__", "__align__"}


def for_the_host(source: str) -> str:
    tokens = [match[0] for match in _TOKEN.finditer(source)]
    code = [i for i, token in enumerate(tokens) if token.strip()[:1] not in ("", "#")]
    words = [tokens[i] for i in code]
    for position, word in enumerate(list(words)):
        if word in _ASM:
            words[position] = "SHIM_ASM"
            if words[position + 1 :][:1] and words[position + 1] in _ASM_QUALIFIERS:
                words[position + 1] = ""
        elif word == "__shared__":
            _rewrite_shared(words, position)
    for i, word in zip(code, words, strict=True):
        tokens[i] = word
    return "".join(tokens)


def _outermost(words: list[str], start: int) -> Iterator[int]:
    """The positions up to a declaration's semicolon that are in no brackets."""
    depth = angles = 0
    for position in range(start, len(words)):
        word = words[position]
        if depth == 0 and (angles == 0 or word == ";"):
            yield position
            if word == ";":
                return
        depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        angles += (depth == 0) * ((word == "<") - (word == ">"))


def _rewrite_shared(words: list[str], position: int) -> None:
    """`T a[N];` keeps its place under another name, and `a` refers to the runtime's memory."""
    start = position
    while start and not words[start - 1].endswith((";", "{", "}")):
        start -= 1
    outermost = list(_outermost(words, start))
    is_dynamic = any(words[i] == "extern" for i in outermost)
    names, last = [], start
    for i in outermost:
        if words[i] in _STORAGE:
            words[i] = "static" if i == position else ""
        elif words[i] == "alignas":  # which g++ takes in fewer places; the memory is aligned anyway
            words[i] = "SHIM_IGNORED"
        elif words[i] in (",", ";"):
            names.append((last, i))
        elif words[i].isidentifier() and words[i] not in _ATTRIBUTES:
            last = i
    for at, end in names:
        name = words[at]
        if not is_dynamic:
            words[at] = f"shim_declared_{name}"
            shared = f'shim::shared(shim_declared_{name}, "the shared variable `{name}`")'
            words[outermost[-1]] += f" static auto& {name} = {shared};"
        elif words[at + 1 : at + 3] == ["[", "]"]:
            words[at : at + 3] = f"(*const {name})", "", ""
            words[end] = f" = shim::DynamicShared(){words[end]}"
