#!/usr/bin/env python3
"""Checks that the imports of each crate run one way, between folders and between files.

A use counts against the file that defines the item, whichever re-exports lead there. Code that is
compiled only for tests is exempt. Method calls name no file, and are not seen.
"""

import argparse
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOTS = [
    "src/lib.rs",
    "src/bin/xpshm/main.rs",
    "xpshm-heap/src/lib.rs",
    "xpmem-shim/src/lib.rs",
    "xpmem-shim/dropin/src/lib.rs",
    "xpshm-heap/src/lib.rs",
]
ONLY_IN_TESTS = {"test", "loom", "fuzzing"}
DEFINERS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}
TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | [bc]?r(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])'
    | '?\w+ | :: | \.\.=? | \S""",
    re.DOTALL | re.VERBOSE,
)

Names = tuple[str, ...]


class Token(NamedTuple):
    """A word or sign, or an opening bracket with all that it encloses."""

    text: str
    line: int
    inside: list["Token"]


@dataclass(eq=False)
class Module:
    file: Path
    # Where the file stands in the crate. An inline module has its file's place.
    place: Names
    parent: "Module | None"
    children: dict[str, "Module"] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)
    imported: dict[str, Names] = field(default_factory=dict)
    globs: list[Names] = field(default_factory=list)
    mentions: list[tuple[Names, int]] = field(default_factory=list)

    def family(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.family()


class Use(NamedTuple):
    user: Module
    owner: Module
    path: Names
    line: int

    def __str__(self) -> str:
        return f"{self.user.file}:{self.line} uses {'::'.join(self.path)} of {self.owner.file}"


def tokens_of(file: Path) -> list[Token]:
    source, line, seen = file.read_text(), 1, 0
    open_groups: list[list[Token]] = [[]]
    for match in TOKEN.finditer(source):
        line, seen = line + source.count("\n", seen, match.start()), match.start()
        if match[0] in (")", "]", "}"):
            open_groups.pop()
        elif not match[0].startswith(("//", "/*")):
            open_groups[-1].append(Token(match[0], line, []))
            if match[0] in ("(", "[", "{"):
                open_groups.append(open_groups[-1][-1].inside)
    return open_groups[0]


def split_at_commas(tokens: list[Token]) -> list[list[Token]]:
    parts: list[list[Token]] = [[]]
    for token in tokens:
        if token.text == ",":
            parts.append([])
        else:
            parts[-1].append(token)
    return [part for part in parts if part]


def needs_tests(condition: list[Token]) -> bool:
    """Whether a `cfg` condition can hold only in a test build."""
    word = condition[0].text
    if word in ("cfg", "all", "any"):
        parts = map(needs_tests, split_at_commas(condition[1].inside))
        return all(parts) if word == "any" else any(parts)
    return word in ONLY_IN_TESTS


def leaves(tree: list[Token], prefix: Names = ()) -> Iterator[tuple[str, Names]]:
    """Each name that a `use` binds, with its path."""
    words = [token.text for token in tree if token.text != "::"]
    if words[-1] == "{":
        for branch in split_at_commas(tree[-1].inside):
            yield from leaves(branch, (*prefix, *words[:-1]))
        return
    path = (*prefix, *(words[:-2] if "as" in words else words))
    if path[-1] in ("self", "*"):
        path = path[:-1]
    yield (path[-1] if words[-1] == "self" else words[-1]), path


def load(file: Path, folder: Path, place: Names, parent: Module | None) -> Module:
    """Reads a module, whose children's files are in `folder`."""
    module = Module(file, place, parent)
    scan(module, folder, tokens_of(file), is_top=True)
    return module


def declare(parent: Module, folder: Path, name: str, body: Token, files: list[str]) -> None:
    """`files` are those that `path` attributes name, one for each target."""
    if body.text == "{":
        parent.children[name] = Module(parent.file, parent.place, parent)
        scan(parent.children[name], folder / name, body.inside, is_top=True)
        return
    usual = [folder / f"{name}.rs", folder / name / "mod.rs"]
    named = [parent.file.parent / file for file in files]
    for index, file in enumerate(named or [next(filter(Path.exists, usual))]):
        child = load(file, folder / name, (*parent.place, name), parent)
        parent.children[f"{name}#{index}" if index else name] = child


def flattened(tokens: list[Token]) -> Iterator[str]:
    for token in tokens:
        yield token.text
        yield from flattened(token.inside)


def scan(module: Module, folder: Path, tokens: list[Token], is_top: bool) -> None:
    """Notes what the tokens declare and mention. `is_top` means outside any item."""
    # The padding also serves as what comes before the first token.
    words = [token.text for token in tokens] + [""] * 3
    files: list[str] = []
    at = 0
    while at < len(tokens):
        word, line = words[at], tokens[at].line
        if words[at : at + 2] == ["#", "["]:
            at += 1
            attribute = tokens[at].inside
            files += re.findall(r'\bpath = "(.*?)"', " ".join(flattened(attribute)))
            if attribute[0].text == "cfg" and needs_tests(attribute):
                ends = (";", "{", "") if is_top else (";", "{", "", ",")
                while words[at] not in ends:
                    at += 1
        elif word == "mod" and words[at + 1] != "$":
            declare(module, folder, words[at + 1], tokens[at + 2], files)
            at, files = at + 2, []
        elif word == "use" and words[at + 1] != "<":
            is_public, end = "pub" in (words[at - 1], words[at - 2]), words.index(";", at)
            for name, path in leaves(tokens[at + 1 : end]):
                if name == "*":
                    module.globs.append(path)
                else:
                    module.imported[name] = path
                if not is_public:
                    module.mentions.append((path, line))
            at = end
        elif word.isidentifier() and words[at - 1] != ".":
            if words[at - 1] in DEFINERS and is_top:
                module.defined.add(word)
            path = (word,)
            while words[at + 1] == "::" and words[at + 2].isidentifier():
                path, at = (*path, words[at + 2]), at + 2
            is_declaration = words[at + 1] == ":" or words[at - 1] in DEFINERS
            if len(path) > 1 or not is_declaration:
                module.mentions.append((path, line))
        else:
            scan(module, folder, tokens[at].inside, is_top=False)
        at += 1


class Target(NamedTuple):
    """A module itself, or an item that it defines."""

    module: Module
    is_item: bool


Trail = frozenset[tuple[Module, str]]


def look_up(module: Module, name: str, is_last: bool, trail: Trail) -> Target | None:
    """What a name means within a module. `trail` stops globs that import each other."""
    if (module, name) in trail:
        return None
    trail |= {(module, name)}
    if name == "self" or (name == "crate" and module.parent is None):
        return Target(module, is_item=False)
    if name in ("super", "crate") and module.parent:
        return look_up(module.parent, "self" if name == "super" else name, is_last, trail)
    # A function may share its name with a module.
    if name in module.children and not is_last:
        return Target(module.children[name], is_item=False)
    if name in module.defined:
        return Target(module, is_item=True)
    if name in module.imported:
        return resolve(module, module.imported[name], trail)
    if name in module.children:
        return Target(module.children[name], is_item=False)
    for glob in module.globs:
        source = resolve(module, (*glob, "self"), trail)
        if source and not source.is_item and (found := look_up(source.module, name, True, trail)):
            return found
    return None


def resolve(module: Module, path: Names, trail: Trail = frozenset()) -> Target | None:
    """`None` for what belongs to another crate, or to a function."""
    target = Target(module, is_item=False)
    for index, name in enumerate(path):
        within = target.module
        # A module that imports a name may pass through itself on the way to that name.
        is_plain = name in ("self", "super", "crate") or (name in within.children and not index)
        found = look_up(within, name, index == len(path) - 1, frozenset() if is_plain else trail)
        if found is None:
            # An item that is nowhere declared was made by a macro.
            is_ours = index > 0 and name not in within.imported
            return Target(within, is_item=True) if is_ours else None
        target = found
        if target.is_item:
            break
    return target


def uses_in(crate: Module) -> Iterator[Use]:
    for module in crate.family():
        for path, line in module.mentions:
            target = resolve(module, path)
            if target and target.is_item and target.module.place != module.place:
                yield Use(module, target.module, path, line)


def circles(uses: list[Use]) -> list[list[Use]]:
    """For each file or folder that is in a circle with its siblings, the shortest such circle."""
    graph: dict[Names, dict[Names, Use]] = defaultdict(dict)
    for use in uses:
        depth = len(os.path.commonprefix([use.user.place, use.owner.place])) + 1
        # A folder's own file is one more sibling of the files within it.
        user, owner = ((*end.place, "")[:depth] for end in (use.user, use.owner))
        graph[user].setdefault(owner, use)
    found = {}
    for start in list(graph):
        routes: dict[Names, list[Use]] = {}
        queue = [start]
        for here in queue:
            for there, use in graph[here].items():
                if there not in routes:
                    routes[there] = [*routes.get(here, []), use]
                    queue.append(there)
        if start in routes:
            found[frozenset(routes[start])] = routes[start]
    return list(found.values())


def layer_faults(crate: Module, uses: list[Use], layers: list[str]) -> Iterator[str]:
    level = {name: depth for depth, layer in enumerate(layers) for name in layer.split(",")}
    for name in sorted(level.keys() - crate.children.keys()):
        yield f"the layers name {name}, which is no module of {crate.file}"
    for name, child in crate.children.items():
        if name not in level and any(len(module.place) > 1 for module in child.family()):
            yield f"the folder {name} is in no layer"
    for use in uses:
        user, owner = ((*end.place, "")[0] for end in (use.user, use.owner))
        if user != owner and {user, owner} <= level.keys() and level[user] >= level[owner]:
            yield f"{owner} is not below {user}: {use}"


def faults(root: Path, layers: list[str]) -> list[str]:
    crate = load(root, root.parent, (), None)
    uses = list(uses_in(crate))
    found = ["\n  ".join(["a circle:", *map(str, circle)]) for circle in circles(uses)]
    return found + (list(layer_faults(crate, uses, layers)) if layers else [])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="*", default=ROOTS, help="each crate's lib.rs or main.rs")
    parser.add_argument(
        "--layers",
        nargs="+",
        default=[],
        metavar="A,B",
        help="the first crate's top modules, highest first; each may use only lower layers",
    )
    arguments = parser.parse_args()
    first, *others = map(Path, arguments.roots)
    found = faults(first, arguments.layers)
    found += [fault for root in others for fault in faults(root, [])]
    for fault in found:
        print(fault)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
