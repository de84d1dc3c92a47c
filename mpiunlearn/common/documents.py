"""Read YAML files and dotted overrides, and word validation errors."""

import copy
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from mpiunlearn.common.errors import InputError, suggestion

LARGEST_FILE = 1 << 20
MOST_VALUES = 200_000
DEEPEST = 20
ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u205f\u3000]"
# Inside a value, such as a file's name, it may be meant.
MISPLACED_SPACE = re.compile(rf"(^-?|:){ODD_SPACE}|{ODD_SPACE}($|#)")
# The places that hold ids and names. In a study they lie below other keys, and positions in lists do not count.
NAMES = re.compile(
    r"(^|\.)(events\.(ids|client|classes)|(backdoor|canary)\.(client|target)|data\.partition\.(column|typical)"
    r"|data\.(label|id|group|text|prompt|columns|may_differ|classes|(levels|missing)(\..*)?))$"
)
NAMED_KEYS = re.compile(r"(^|\.)data\.(sites|levels|missing|normalise\.(mean|std))$")
TEXT = "tag:yaml.org,2002:str"
Model = TypeVar("Model", bound=BaseModel)


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does: 1e-3 is a float, and 010 is ten."""

    def construct_yaml_int(self, node: Any) -> int:
        return int(node.value) if node.value.isdigit() else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)


def shipped() -> dict[str, Path]:
    """The configs that can be named without a path, from the wheel or from a checkout."""
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in folder.glob("*.yaml")}


def locate(name: str | Path, beside: Path = Path()) -> tuple[Path, Path]:
    """A config file, and the folder that its relative paths start from."""
    path = beside / os.path.expanduser(os.path.expandvars(name))
    if path.is_file():
        return path, path.parent.absolute()
    if str(name) in shipped():
        return shipped()[str(name)], Path.cwd()
    raise InputError(f"{name} is neither a file nor a shipped config; {suggestion(str(name), shipped())}")


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"{path}: a config may have at most {LARGEST_FILE >> 20} MiB")
        document = parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if document is None:
        raise InputError(f"{path} is empty; a config that takes every default is written as {{}}")
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected lines of the form `key: value`; a config is YAML, and names the data")
    return document


def parse(text: str | bytes, where: str, key: str = "") -> Any:
    """The value of some YAML. `key` is its dotted place in a config, if it is not a whole file."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        for count, _ in enumerate(_walk(root, where, 0)):
            if count > MOST_VALUES:
                raise InputError(f"{where}: more than {MOST_VALUES:,} values once aliases are expanded")
        return loader.construct_document(_as_written(root, _below("", key)))
    except RecursionError as error:
        raise InputError(f"{where}: nested more than {DEEPEST} deep") from error
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, where) from error
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where}: not valid YAML in UTF-8: {str(error).splitlines()[0]}") from error


def _syntax_error(error: yaml.MarkedYAMLError, text: str | bytes, where: str) -> InputError:
    """The error in a user's words. An odd space in the lines before it is the likelier cause, and is raised first."""
    place = where
    if error.problem_mark:
        lines = (text if isinstance(text, str) else text.decode(errors="replace")).splitlines()
        last = error.problem_mark.line
        first = max(0, min(last, (error.context_mark or error.problem_mark).line) - 1)
        for number, line in enumerate(lines[first : last + 1], first):
            _refuse_odd_space(re.search(ODD_SPACE, line.partition("#")[0]), where, number)
        place += f", line {last + 1}"
    mend = "; indent with spaces, not tabs" if r"'\t'" in str(error.problem) else ""
    return InputError(f"{place}: not valid YAML: {error.problem}{mend}")


def _walk(node: yaml.Node, where: str, depth: int) -> Iterator[yaml.Node]:
    if depth > DEEPEST:
        raise InputError(f"{where}: nested more than {DEEPEST} deep")
    yield node
    if isinstance(node, yaml.ScalarNode) and not node.style:
        _refuse_odd_space(MISPLACED_SPACE.search(node.value), where, node.start_mark.line)
    children = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise InputError(
                    f"{where}, line {key.start_mark.line + 1}: the key {key.value!r:.60} is repeated or no word"
                )
            _refuse_odd_space(None if key.style else re.search(ODD_SPACE, key.value), where, key.start_mark.line)
            seen.add(key.value)
        children = [value for _, value in node.value]
    for child in children:
        yield from _walk(child, where, depth + 1)


def _as_written(node: yaml.Node, place: str) -> yaml.Node:
    """A copy in which ids and names are the text that was written. YAML would make 121 of 12_1, and false of no."""
    copied = copy.copy(node)
    if isinstance(node, yaml.SequenceNode):
        copied.value = [_as_written(child, place) for child in node.value]
    elif isinstance(node, yaml.MappingNode):
        copied.value = []
        for key, value in node.value:
            merges = key.tag.endswith(":merge")
            name = yaml.ScalarNode(TEXT, key.value) if NAMED_KEYS.search(place) and not merges else key
            copied.value.append((name, _as_written(value, place if merges else _below(place, key.value))))
    elif NAMES.search(place):
        is_plain_number = node.tag.endswith(":int") and re.fullmatch("0|-?[1-9][0-9]*", node.value)
        copied.tag = node.tag if is_plain_number or node.tag.endswith(":null") else TEXT
    return copied


def _below(place: str, key: str) -> str:
    return ".".join(part for part in (place, *key.split(".")) if part and not part.isdecimal())


def _refuse_odd_space(found: re.Match[str] | None, where: str, line: int) -> None:
    if found:
        space = next(letter for letter in found.group() if re.match(ODD_SPACE, letter))
        raise InputError(
            f"{where}, line {line + 1}: it has a {unicodedata.name(space).lower()} (U+{ord(space):04X}),"
            " which YAML takes for a letter; type a plain space, or put the text in quotes"
        )


def parse_overrides(words: list[str] | tuple[str, ...]) -> dict[str, Any]:
    overrides = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key:
            raise InputError(f"{word!r} is no override; write KEY=VALUE, as in train.lr=0.01")
        # A path is text, whatever YAML would make of its punctuation.
        is_path = key.endswith((".path", ".root", ".weights", ".pretrained", ".revision")) and value != "null"
        overrides[key.strip()] = value if is_path else parse(value, key, key.strip())
    return overrides


def overridden(document: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with dotted keys set. A number in a key indexes a list, and a mapping changes only the keys it names."""
    result = copy.deepcopy(dict(document))
    for dotted, value in overrides.items():
        *parents, last = str(dotted).split(".")
        if len(parents) >= DEEPEST:
            raise InputError(f"{dotted:.40}...: nested more than {DEEPEST} deep")
        node: Any = result
        try:
            for part in parents:
                if isinstance(node, dict) and node.get(part) is None:
                    node[part] = {}
                node = node[int(part) if isinstance(node, list) else part]
            place: Any = int(last) if isinstance(node, list) else last
            node[place] = _merged(node[place] if isinstance(node, list) else node.get(place), value)
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            raise InputError(f"{dotted}: the config has no such place to set") from error
    return result


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return copy.deepcopy(new)


def flattened(document: Any, prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """The document's values by their dotted keys."""
    if depth > 3 * DEEPEST:  # a file's depth, then an override's key and its value
        raise InputError(f"{prefix:.40}...: nested more than {DEEPEST} deep")
    if not isinstance(document, dict):
        return {prefix[:-1]: document}
    return {k: v for key, value in document.items() for k, v in flattened(value, f"{prefix}{key}.", depth + 1).items()}


def validated(model: type[Model], document: Mapping[str, Any], where: object) -> Model:
    """The document as this model, or an InputError that names `where`, the key and the cause."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        first = max(error.errors(), key=lambda problem: problem["type"] == "value_error")
        key = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
        cause = first["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if first["type"] == "model_type":
            cause = "should be a section of `key: value` lines"
        if first["type"] not in ("value_error", "missing"):
            cause += f", not {first['input']!r:.60}"
        raise InputError(": ".join(filter(None, [str(where), key, cause]))) from error
