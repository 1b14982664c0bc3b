"""HTML for a notebook. It has no script and no style sheet, and every value is escaped."""

import functools
from typing import TYPE_CHECKING, Any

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
