"""Generate docs/api.md from the docstrings of the public classes: `python -m scripts.make_api_reference`."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path

import holo_lab
from holo_lab.app.ptychography.service import PtychographyService
from holo_lab.app.whole_panel.service import WholePanelService

REFERENCE_PATH = Path(__file__).parents[1] / "docs" / "api.md"


def format_docstring(member: object) -> str:
    """Convert a Google-style docstring to Markdown, with each `name: description` entry as a list item."""
    text = re.sub(r"\n {8,}", " ", inspect.getdoc(member) or "")
    text = re.sub(r"^ {4}(\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^([A-Z]\w+:)\n *", r"\1\n\n", text, flags=re.MULTILINE)


def format_parameters(function) -> str:
    """Return the parameter list with defaults, without annotations and without `self`."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def read_field_docstring(owner: type, name: str) -> str:
    """Return the string literal that follows the field `name` in the source of `owner`."""
    match = re.search(rf'^    {name}: .*\n    """((?s:.*?))"""', inspect.getsource(owner), re.MULTILINE)
    return " ".join(match[1].split()) if match else ""


def iter_paragraphs(title: str, owner: type, documented: set[type]) -> Iterator[str]:
    """Yield the section of the class `owner`, without members inherited from the `documented` classes."""
    bases = [base for base in owner.__mro__ if base.__module__.startswith("holo_lab") and base not in documented]
    yield f"## `{title}`"
    yield format_docstring(owner)
    if inherited := [f"`{base.__name__}`" for base in owner.__mro__ if base in documented]:
        yield f"It also has the members of {' and '.join(inherited)}."
    if is_dataclass(owner):
        yield "\n".join(
            f"- `{field.name}`: {read_field_docstring(base, field.name)}".rstrip(": ")
            for field in fields(owner)
            for base in bases
            if field.name in inspect.get_annotations(base) and f" {field.name}: " not in (owner.__doc__ or "")
        )
    members = {name: member for base in reversed(bases) for name, member in vars(base).items() if name[0] != "_"}
    for name, member in members.items():
        if isinstance(member, property):
            yield f"### `{name}`\n\n{format_docstring(member)}"
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield f"### `{name}{format_parameters(getattr(owner, name))}`\n\n{format_docstring(getattr(owner, name))}"


def render_reference() -> str:
    """Return the text of docs/api.md."""
    public = {name: getattr(holo_lab, name) for name in holo_lab.__all__}
    classes = {"Lab": public.pop("Lab"), "Lab.panel": WholePanelService, "Lab.fp": PtychographyService, **public}
    paragraphs = ["# Python API", "Generated from the docstrings by `python -m scripts.make_api_reference`."]
    documented: set[type] = set()
    for title, owner in classes.items():
        if inspect.isclass(owner):
            paragraphs += iter_paragraphs(title, owner, documented)
            documented.add(owner)
        else:
            paragraphs += [f"## `{title}`", format_docstring(owner)]
    return "\n\n".join(filter(None, map(str.strip, paragraphs))) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), "utf-8")
