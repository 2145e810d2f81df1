"""The self-contained HTML page of an evaluation's report."""

import base64
import io
from collections.abc import Iterator, Sequence
from html import escape

from matplotlib.figure import Figure

from holo_lab.app.gladrow2019 import plots
from holo_lab.app.gladrow2019.scores import REPEAT, TEST, Evaluation
from holo_lab.core.jobs import Job

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1200px; margin: 2em auto; padding: 0 1em; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25em .7em; border-bottom: 1px solid #ccc; text-align: right; }
th:nth-child(-n+2), td:nth-child(-n+2) { text-align: left; }
img { max-width: 100%; }
"""


def render_report_page(evaluation: Evaluation, title: str, table_cells: list[list[str]], job: Job) -> str:
    """Return the HTML for `evaluation`, whose Table 1 is `table_cells`, with the header row first."""
    fragments = []
    for fragment in _iter_html_fragments(evaluation, title, table_cells):
        job.report_progress("drawing the report")
        fragments.append(fragment)
    return "\n".join(fragments)


def _iter_html_fragments(evaluation: Evaluation, title: str, table_cells: list[list[str]]) -> Iterator[str]:
    yield f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
    yield _format_element("h1", title)
    yield _format_element(
        "p",
        f"{evaluation.bench}. Calibration {evaluation.calibration}, seed {evaluation.seed}, {evaluation.created}. "
        f"{len(evaluation.sets[0].images)} targets a set; {evaluation.frames} frames in {evaluation.seconds:.0f} s.",
    )
    yield _format_element("h2", "Errors (the paper's Table 1)")
    header, *rows = table_cells
    yield f"<table>{_format_table_row('th', header)}{''.join(_format_table_row('td', row) for row in rows)}</table>"
    yield _format_element(
        "p",
        "Means over the targets, with standard errors, for the best measured draw. Test targets are unseen camera "
        "frames; synthetic ones follow Eq. 5, and may be infeasible on this bench. “repeat” shows a test target's own "
        "hologram again: its error is the floor due to noise and drift. “frames” are those that a method learned from, "
        "calibration included. E_I depends on brightness, so it cannot be compared between benches.",
    )
    for method, reason in evaluation.skipped_methods.items():
        yield _format_element("p", f"Not evaluated: {method}. {reason}")

    yield _format_element("h2", "Invariances (Fig. 2)")
    yield _format_element("p", "In an f-matrix, hue is phase and brightness is amplitude.")
    yield _format_image(plots.plot_invariances(evaluation.invariances), "Gain and phase invariances, measured")
    for target_set in evaluation.sets:
        error_figure, example_figures = (
            ("Fig. 5", "Figs. 6–9") if target_set.name == TEST else ("Fig. 10", "Figs. 11–14")
        )
        yield _format_element("h2", f"Errors on the {target_set.name} set ({error_figure})")
        yield _format_element(
            "p", "Red is the lowest error of a target's draws, and grey the highest. Scales are logarithmic."
        )
        yield _format_image(plots.plot_errors(target_set), f"Errors on the {target_set.name} set")
        yield _format_element("h2", f"The last examples of the {target_set.name} set ({example_figures})")
        yield _format_element(
            "p", "Each is headed by its number and its best draw's NRMSE. None was chosen, and none enhanced."
        )
        for method, trials in target_set.trials.items():
            if method != REPEAT:
                yield _format_element("h3", method)
                yield _format_image(plots.plot_examples(target_set, trials), f"{method} on the {target_set.name} set")
    if trained := [info for info in evaluation.models.values() if info.curves]:
        yield _format_element("h2", "Training")
        yield _format_image(plots.plot_loss_curves(trained), "Loss curves")
    yield "</html>"


def _format_element(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _format_table_row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(_format_element(tag, cell) for cell in cells)}</tr>"


def _format_image(figure: Figure, description: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
