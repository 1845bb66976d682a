"""Fills the Jinja templates that a package keeps in its folder templates/."""

import functools
import re
from typing import Any

from .text import printable


def render(package: str, template: str, /, **values: Any) -> str:
    return str(_environment(package).get_template(f"{template}.jinja").render(values))


@functools.cache
def _environment(package: str) -> Any:
    import jinja2  # an export's own loader, which carries this package, has only NumPy

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"printable": lambda value: printable(str(value)), "in_c": _c_string}
    environment.filters["in_comment"] = lambda text: re.sub(r"([*/?])(?=[*/?])", r"\1\\", printable(text))
    return environment


def _c_string(text: str) -> str:
    """A literal that is safe inside a comment too."""
    plain = b" _-.:,+=()[]"
    bytes_ = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if bytes([b]).isalnum() or b in plain else f"\\{b:03o}" for b in bytes_) + '"'
