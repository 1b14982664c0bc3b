"""HTML for a notebook. It has no script and no style sheet, and every value is escaped."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from archive import summary

if TYPE_CHECKING:
    import jinja2


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2

    loader = jinja2.PackageLoader("archive.views")
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )


def render(template: str, **values: Any) -> str:
    """Jupyter would typeset whatever stands between two dollar signs, but for these classes."""
    body = _templates().get_template(f"{template}.html.j2").render(values)
    return f'<div class="tex2jax_ignore mathjax_ignore">\n{body}\n</div>'


class Summary(summary.Summary):
    """Equal to the plain summary that it was made from, and displayed as tables."""

    @classmethod
    def of(cls, plain: summary.Summary) -> "Summary":
        return cls(**{field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)})

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, summary.Summary) else NotImplemented

    def _repr_html_(self) -> str:
        return render("summary", summary=self, path=None)
