"""The commands for Gladrow 2019: training, evaluation, and the import and export of data sets and models."""

from __future__ import annotations

import argparse
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

from holo_lab.core.errors import InputError
from holo_lab.models.gladrow2019.settings import GenerativeTrainingSettings
from holo_lab.ui.cli.command import AddCommand, CommandResult

if TYPE_CHECKING:
    from pathlib import Path

    from holo_lab.app.gladrow2019.scores import Evaluation
    from holo_lab.app.lab import Lab
    from holo_lab.app.workspace.model_store import ModelInfo
    from holo_lab.core.jobs import Job

_SETTING_HELP = {
    "epochs": "passes over the data",
    "batch_size": "pairs in each batch",
    "learning_rate": "learning rate of every optimiser",
    "latent": "length of the latent vector",
    "discriminator_steps": "cgan: discriminator steps for each generator step",
    "alpha": "cvae-forward: weight of the forward loss",
    "beta": "weight of the reconstruction loss",
    "seed": "the same seed gives the same model",
}


def add_commands(add_command: AddCommand) -> None:
    """Register this module's subcommands."""
    train = add_command(
        "train", _run_train, "train one of the paper's networks on a data set, or `fast` through the twin"
    )
    train.add_argument("model", choices=("cvae", "cgan", "cvae-forward", "fast"))
    train.add_argument("--data", metavar="NAME", help="the data set (default: the newest)")
    for setting in fields(GenerativeTrainingSettings):
        text = f"{_SETTING_HELP[setting.name]} (the paper's networks: {setting.default})"
        train.add_argument(_format_flag(setting.name), type=type(setting.default), metavar="N", help=text)
    train.add_argument("--steps", type=int, metavar="N", help="fast: training steps")

    evaluate = add_command("evaluate", _run_evaluate, "measure the paper's Table 1 on this bench, and write a report")
    evaluate.add_argument("--draws", type=int, default=5, metavar="N", help="samples for each target (default: 5)")
    evaluate.add_argument("--seed", type=int, default=0, metavar="N", help="seed of the targets and the samples")
    evaluate.add_argument(
        "--method",
        action="append",
        metavar="M",
        help="evaluate only this method; may be repeated (default: all that are available)",
    )
    reproduce = add_command(
        "reproduce", _run_reproduce, "repeat the whole paper: calibrate, acquire, train and evaluate"
    )
    reproduce.add_argument("--patterns", type=int, default=50_000, metavar="N", help="3 frames each (default: 50000)")
    reproduce.add_argument(
        "--epochs", type=int, default=GenerativeTrainingSettings.epochs, metavar="N", help="(default: %(default)s)"
    )
    for command in (evaluate, reproduce):
        command.add_argument("--targets", type=int, default=500, metavar="N", help="targets in each set (default: 500)")
    noisy_square = add_command(
        "noisy-square", _run_noisy_square, "the paper's Fig. 3: invert y = x^2 + noise; needs no bench"
    )
    for command in (evaluate, reproduce, noisy_square):
        command.add_argument("--out", metavar="DIR", help="default: a new directory in the workspace's results")

    models = add_command("models", _run_models, "list the trained models")
    models.add_argument("--add", metavar="DIR", help="first import a model from another workspace")

    export = add_command("export", _run_export, "write a data set as .npz or HDF5")
    export.add_argument("name", metavar="NAME")
    export.add_argument("file", metavar="FILE", help="ending in .npz, .h5 or .hdf5")

    import_ = add_command("import", _run_import, "read a data set in the text format of the paper's author")
    import_.add_argument("name", metavar="NAME", help="name of the new data set")
    import_.add_argument("directory", metavar="DIR", help="contains inFourier, out and optionally inFourierIm")
    import_.add_argument("--imaginary", action="store_true", help="inFourierIm holds imaginary parts, not phases")

    merge = add_command("merge", _run_merge, "join data sets from one bench into a new one")
    merge.add_argument("name", metavar="NAME", help="name of the new data set")
    merge.add_argument("sources", metavar="SOURCE", nargs="+")


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _run_train(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    options = ["data", "steps", *_SETTING_HELP]
    specified_options = {name: value for name in options if (value := getattr(args, name)) is not None}
    allowed_options = {"seed", "steps"} if args.model == "fast" else set(options) - {"steps"}
    if invalid_options := sorted(specified_options.keys() - allowed_options):
        raise InputError(f"{_format_flag(invalid_options[0])} does not apply to {args.model}. Remove it.")
    info = lab.train(args.model, job=job, **specified_options)
    text = f"Trained {info.kind} as model {info.name} in {info.seconds:.0f} s. Validation error: {info.score:.3f}."
    comparable_models = [other for other in lab.models() if (other.kind, other.scope) == (info.kind, info.scope)]
    best_model = min(comparable_models, key=lambda other: other.score)
    if info.scope.bench is None:
        text += " Its data is from an unknown bench, so it will not be used on this one."
    elif info.kind != "fast" and best_model.score < info.score:
        text += f" Model {best_model.name} is better ({best_model.score:.3f}) and stays in use."
    if warning := _describe_model(info):
        text += f"\n{warning}"
    if info.curves:
        from holo_lab.app.gladrow2019.plots import plot_loss_curves, save_figure

        path = lab.workspace.results / f"training-{info.name}.png"
        save_figure(plot_loss_curves([info]), path)
        text += f"\nLoss curves: {path}"
    return CommandResult(text, _model_to_dict(info))


def _describe_model(info: ModelInfo) -> str | None:
    from holo_lab.app.gladrow2019.samplers import describe_useless_model  # imports numpy

    return describe_useless_model(info)


def _run_evaluate(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    return _format_evaluation(*lab.evaluate_and_report(args.out, args.targets, args.draws, args.seed, args.method, job))


def _run_reproduce(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    return _format_evaluation(*lab.reproduce(args.out, args.patterns, args.epochs, args.targets, job))


def _format_evaluation(evaluation: Evaluation, report: Path) -> CommandResult:
    from holo_lab.app.gladrow2019.report import format_table_cells

    cells = format_table_cells(evaluation)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["Mean error of the best draw, with its standard error:"]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    lines += [f"Not evaluated: {method}. {reason}" for method, reason in evaluation.skipped_methods.items()]
    values: dict[str, Any] = {"rows": [asdict(row) for row in evaluation.rows], "left_out": evaluation.skipped_methods}
    values |= {"report": report, "frames": evaluation.frames, "seconds": evaluation.seconds}
    return CommandResult("\n".join([*lines, f"Report: {report}"]), values)


def _run_noisy_square(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    inversions, figure_path = lab.run_noisy_square(args.out, job)
    rows = [
        {
            "model": inversion.name,
            "noise": inversion.noise,
            "error": inversion.error,
            "positive_share": inversion.positive_fraction,
        }
        for inversion in inversions
    ]
    line_format = "{model:<20} noise {noise:.2f}  E_y {error:.4f}  {positive_share:.0%} on the positive branch"
    text = "\n".join([*map(line_format.format_map, rows), f"Figure: {figure_path}"])
    return CommandResult(text, {"rows": rows, "figure": figure_path}, depends_on_bench=False)


def _model_to_dict(info: ModelInfo) -> dict[str, Any]:
    return asdict(info) | {"scope": str(info.scope)}


def _run_models(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    if args.add:
        lab.import_model(args.add)
    models, unreadable = lab.models(), lab.list_model_errors()
    lines = [f"Models in {lab.workspace.models}. Within a kind, the lowest error is the best."]
    for scope in dict.fromkeys(info.scope for info in models):
        lines.append(f"For {scope}:")
        lines += [
            f"  {info.name}  {info.kind:<12}  error {info.score:.3f}  {info.created[:10]}  "
            + (f'{info.frames} pairs of "{info.data}"' if info.data else f"calibration {info.calibration}")
            for info in models
            if info.scope == scope
        ]
    lines += filter(None, map(_describe_model, models))
    text = "\n".join(lines) if models else "There are no models yet. Train one with `holo-lab train`."
    values = {"models": [_model_to_dict(info) for info in models], "unreadable": unreadable}
    return CommandResult("\n".join([text, *unreadable]), values)


def _run_export(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    pair_count = lab.export(args.name, args.file, job)
    return CommandResult(f"Wrote {pair_count} pairs to {args.file}.", {"pairs": pair_count})


def _run_import(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    pair_count = lab.import_data(args.name, args.directory, args.imaginary, job)
    return CommandResult(
        f'Imported {pair_count} pairs as "{args.name}".', {"pairs": pair_count}, depends_on_bench=False
    )


def _run_merge(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    pair_count = lab.merge(args.name, args.sources, job)
    return CommandResult(f'Merged {pair_count} pairs into "{args.name}".', {"pairs": pair_count})
