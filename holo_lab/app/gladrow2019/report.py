"""The report of an evaluation: two CSV tables and a self-contained HTML page."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, fields
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from holo_lab.app.context import LabContext
from holo_lab.app.gladrow2019.evaluation import evaluate_methods
from holo_lab.app.gladrow2019.samplers import SamplerProvider
from holo_lab.app.gladrow2019.scores import REPEAT, Evaluation, EvaluationRow
from holo_lab.app.io.result_writer import ResultKind, ResultWriter
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.jobs import Job
from holo_lab.core.worker.process import WorkerModule

if TYPE_CHECKING:
    from holo_lab.app.gladrow2019 import report_page
else:
    report_page = WorkerModule("holo_lab.app.gladrow2019.report_page")

_REPORT_FILES = ("table.csv", "draws.csv", "report.html")
_TITLE = "Gladrow 2019 on "


def _list_unmanifested_files(directory: Path) -> tuple[str, ...]:
    page = directory / "report.html"
    return _REPORT_FILES if page.is_file() and f"<title>{_TITLE}".encode() in page.read_bytes() else ()


EVALUATION_RESULT = ResultKind("evaluation", _list_unmanifested_files)


def get_output_directory(workspace: Workspace, output_directory: str | Path | None, name: str) -> Path:
    """Return `output_directory` if given, otherwise a timestamped path with the prefix `name` in the results."""
    return Path(output_directory) if output_directory else workspace.results / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"


def create_report_writer(workspace: Workspace, output_directory: str | Path | None) -> ResultWriter:
    """Return the writer of a report in `output_directory`, or in a new directory among the results."""
    return ResultWriter(
        get_output_directory(workspace, output_directory, "evaluation"), EVALUATION_RESULT, _REPORT_FILES
    )


def evaluate_and_report(
    context: LabContext,
    get_sampler: SamplerProvider,
    output_directory: str | Path | None = None,
    target_count: int = 500,
    sample_count: int = 5,
    seed: int = 0,
    methods: Sequence[str] | None = None,
    job: Job | None = None,
) -> tuple[Evaluation, Path]:
    """Run `evaluate_methods` with these arguments, and write its report to `output_directory`.

    Returns:
        The evaluation, and the path of `report.html`.
    """
    writer = create_report_writer(context.workspace, output_directory)
    evaluation = evaluate_methods(context, get_sampler, target_count, sample_count, seed, methods, job)
    with writer.open_transaction() as staging_directory:
        _write_report(evaluation, staging_directory, job)
    return evaluation, writer.directory / "report.html"


def format_table_cells(evaluation: Evaluation) -> list[list[str]]:
    """Return Table 1 of `evaluation` as rows of strings, the header row first."""
    cells = [["set", "method", "NRMSE", "worst draw", "E_I %", "E_f %", "draws", "s a target", "frames", "training s"]]
    for row in evaluation.rows:
        error_cells = [
            f"{row.nrmse:.3f} ± {row.nrmse_se:.3f}",
            f"{row.worst_nrmse:.3f} ± {row.worst_nrmse_se:.3f}",
            f"{row.e_i_percent:.2f} ± {row.e_i_percent_se:.2f}",
            "" if row.e_f_percent is None else f"{row.e_f_percent:.1f} ± {row.e_f_percent_se:.1f}",
        ]
        cost = [f"{row.seconds_per_target:.3f}", str(row.learning_frames), f"{row.training_seconds:.0f}"]
        cells.append(
            [row.set, row.method, *error_cells, f"{row.draws:.3g}", *([""] * 3 if row.method == REPEAT else cost)]
        )
    return cells


def _write_report(evaluation: Evaluation, directory: Path, job: Job | None) -> None:
    simulated = evaluation.bench.simulated
    _write_csv(
        directory / "table.csv",
        [*(column.name for column in fields(EvaluationRow)), "simulated"],
        ([*astuple(row), simulated] for row in evaluation.rows),
    )
    _write_csv(
        directory / "draws.csv",
        ["method", "set", "target", "draw", "nrmse", "e_i_percent", "e_f_percent", "simulated"],
        ([*row, simulated] for row in _iter_sample_rows(evaluation)),
    )
    bench_name = "a simulated bench" if simulated else "this bench"
    page = report_page.render_report_page(evaluation, _TITLE + bench_name, format_table_cells(evaluation), job or Job())
    (directory / "report.html").write_text(page, "utf-8")


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)


def _iter_sample_rows(evaluation: Evaluation) -> Iterator[list[object]]:
    for target_set in evaluation.sets:
        for method, trials in target_set.trials.items():
            for target_number, trial in enumerate(trials, 1):
                for sample_index, error in enumerate(trial.nrmse):
                    e_f = None if trial.f_error is None else 100 * trial.f_error[sample_index]
                    yield [
                        method,
                        target_set.name,
                        target_number,
                        sample_index + 1,
                        error,
                        100 * trial.intensity_error[sample_index],
                        e_f,
                    ]
