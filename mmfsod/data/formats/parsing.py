"""Size limits, value parsing and error messages that all label readers use."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from mmfsod.errors import UserError

MAX_JSON_MIB = 2048
MAX_LIST_MIB = 256  # a list of images, or CVAT's XML
MAX_LABEL_MIB = 8  # one image's XML or YOLO text
MAX_NUMBER = 1e9

ObjectHook = Callable[[dict[str, Any]], Any]

_CONTENT_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, SyntaxError)


def make_unknown_class_error(name: str, known: Iterable[str]) -> UserError:
    """Return the error for a class `name` that is not among the `known` classes."""
    return UserError(f"Unknown class {name!r}. The known classes are: {', '.join(known) or 'none'}.")


def make_unknown_id_error(location: str, class_id: Any, names: dict[Any, str]) -> UserError:
    """Return the error for a `class_id` that is not a key of `names`. `location` names the file or line."""
    error = make_unknown_class_error(str(class_id), (f"{key} ({name})" for key, name in names.items()))
    return UserError(f"{location}: {error} Add it to the class names.")


@contextmanager
def wrap_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert the block's I/O and content errors to a `UserError`, so that readers need no type checks."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be {format_name}. Export it again.") from error
    except _CONTENT_ERRORS as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{path} is not valid {format_name}: {cause[:200]}. Fix or re-export it.") from error


def read_limited_bytes(path: Path, limit_mib: int) -> bytes:
    """Return the file's content, or raise `UserError` if it exceeds `limit_mib`."""
    size = path.stat().st_size
    if size > limit_mib << 20:
        raise UserError(f"{path} is over the limit of {limit_mib:,} MiB for this file type. Split it.")
    with path.open("rb") as file:
        return file.read(size)


def read_lines(path: Path, limit_mib: int) -> list[str]:
    """Return the stripped lines, including blank ones so that line numbers stay valid."""
    with wrap_read_errors(path, "text"):
        return [line.strip() for line in read_limited_bytes(path, limit_mib).decode("utf-8-sig").splitlines()]


def parse_xml(path: Path, limit_mib: int, root_tag: str) -> ElementTree.Element:
    """Return the root element, which must be `root_tag`. Call this inside `wrap_read_errors`."""
    data = read_limited_bytes(path, limit_mib)
    if b"<!ENTITY" in data.replace(b"\0", b""):  # without the zeros, UTF-16 matches too
        raise ValueError("it declares XML entities, which are never expanded")
    root = ElementTree.fromstring(data.lstrip())
    if root.tag != root_tag:
        raise ValueError(f"its root is <{root.tag}>, not <{root_tag}>")
    return root


def parse_json(path: Path, object_hook: ObjectHook | None = None) -> Any:
    """Return the file's content. Call this inside `wrap_read_errors`."""
    return json.loads(read_limited_bytes(path, MAX_JSON_MIB), object_hook=object_hook)


def parse_json_object(path: Path, object_hook: ObjectHook | None = None) -> dict[str, Any]:
    """Like `parse_json`, for a file whose top level must be an object."""
    content = parse_json(path, object_hook)
    if not isinstance(content, dict):
        raise ValueError("its top level is not an object")
    return content


def parse_number(value: Any) -> float:
    """Return `value` as a float, or raise `ValueError` unless its magnitude is below `MAX_NUMBER`."""
    if value is None:
        raise ValueError("a number is missing")
    result = float(value)
    if not abs(result) < MAX_NUMBER:  # true of NaN too
        raise ValueError(f"{value!r} is not a finite number below {MAX_NUMBER:,.0f}")
    return result


def parse_size(value: Any) -> int:
    """Return a declared width or height in pixels, or 0 if it is missing."""
    return max(0, round(parse_number(value or 0)))


def parse_flag(value: Any) -> bool:
    """Return whether `value` is one of the spellings of true."""
    return bool(value) and str(value).strip().lower() in ("1", "1.0", "true", "yes")


def parse_class_name(value: Any) -> str:
    """Return `value` as a string, or raise `ValueError` if it is blank."""
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("a class has no name")
    return str(value).encode().decode()  # Raises on a lone surrogate, which no output can encode.
