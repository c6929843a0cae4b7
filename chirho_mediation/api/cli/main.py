"""The commands. Nothing heavy is imported until one of them needs it."""

import gc
import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chirho_mediation as cm
from chirho_mediation.api.cli.examples import DEFAULT, example_config, example_configs
from chirho_mediation.api.cli.flags import Parser, add_flags, given_options
from chirho_mediation.errors import MediationError, listing
from chirho_mediation.study.checked import Checked
from chirho_mediation.study.options.config import read_config
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import AttributionOptions, BatchOptions, EffectOptions

_DETAILS = "print every effect, the equations and the assumptions"


def program() -> int:
    """The console script. Collecting garbage while torch and Lightning load, and again at exit, costs a second."""
    gc.set_threshold(500_000)
    status = main()
    gc.freeze()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack the script of a column's name
    try:
        arguments = _parser().parse_args(argv)
        arguments.command(arguments)
    except MediationError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> Parser:
    parser = Parser(prog="chirho-mediation", description=cm.__doc__)
    parser.add_argument("--version", action="version", version=cm.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Any, purpose: str) -> Parser:
        added = commands.add_parser(name, help=purpose, description=purpose)
        added.set_defaults(command=function)
        added.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
        return added

    run = command("run", _run, "fit a table and split the treatment's effect")
    run.add_argument(
        "file", type=Path, help="a table, a YAML config or a saved fit; flags override its options"
    )
    example = command("example", _example, "run an example that ships with the package")
    example.add_argument("name", nargs="?", default=DEFAULT, help=f"one of {listing(example_configs())}")
    effect = command("effect", _effect, "estimate the total effect and the effect on the treated")
    effect.add_argument("file", type=Path, help="a table, a YAML config or a saved fit")
    effect.add_argument("--report", type=Path, metavar="FOLDER", help="write a report there")
    for analysis, kind in ((run, Options), (example, Options), (effect, EffectOptions)):
        analysis.add_argument(
            "--out",
            type=Path,
            metavar="FOLDER",
            help="write the fit, which holds every row, and its tables there",
        )
        analysis.add_argument("--details", action="store_true", help=_DETAILS)
        add_flags(analysis, kind)
    check = command("check", _check, "check the equations of a fit against the data")
    check.add_argument(
        "file", type=Path, help="a table, a YAML config, a saved fit or a folder that --out wrote"
    )
    add_flags(check, Options)
    report = command("report", _report, "write a report to submit, with its figures and tables")
    report.add_argument(
        "file", type=Path, help="a table, a YAML config, a saved fit or a folder that --out wrote"
    )
    report.add_argument(
        "--out", type=Path, default=Path("report"), metavar="FOLDER", help="(default: report)"
    )
    report.add_argument(
        "--no-refit", action="store_true", help="leave out the curve along rho and the robustness table"
    )
    add_flags(report, Options)
    batch = command("batch", _batch, "run many analyses, and print one table as CSV")
    batch.add_argument("file", type=Path, help="a YAML config with vary or by, or a table")
    add_flags(batch, BatchOptions)
    add_flags(batch, Options)
    identify = command("identify", _identify, "say which effects a causal graph identifies")
    identify.add_argument("graph", help="dagitty text, or a file of it")
    identify.add_argument(
        "-t", "--treatment", action="append", help="repeat for a joint effect (default: [exposure])"
    )
    identify.add_argument("-y", "--outcome", help="(default: [outcome])")
    identify.add_argument("-m", "--mediators", action="append", help="repeat for several")
    add_flags(command("attribute", _attribute, "bound the probabilities of causation"), AttributionOptions)
    return parser


def _configured(path: Path) -> tuple[Any, dict[str, Any]]:
    return read_config(path) if path.suffix.lower() in (".yaml", ".yml") else (path, {})


def _batch(arguments: Namespace) -> None:
    from chirho_mediation.report.files import spreadsheet_csv

    data, options = _configured(arguments.file)
    options = options | given_options(arguments, Options) | given_options(arguments, BatchOptions)
    table = cm.batch(data, **options)
    if arguments.json:
        print(table.to_json(orient="records", double_precision=15))
    else:
        print(spreadsheet_csv(table).decode("utf-8-sig").rstrip())


def _fitted(arguments: Namespace, kind: type[Checked] = Options) -> Any:
    """Open a saved fit, or fit a table or a config."""
    path = arguments.file
    asked = given_options(arguments, kind)
    if os.path.isdir(path) or path.suffix == ".safetensors":
        return cm.load(path).query(**asked) if asked else cm.load(path)
    data, options = _configured(path)
    options |= asked
    kind.checked(options)  # before the seconds that torch takes to load
    analyse = cm.effect if kind is EffectOptions else cm.mediate
    return analyse(data, **options)


def _check(arguments: Namespace) -> None:
    _show(_fitted(arguments).check(), arguments)


def _report(arguments: Namespace) -> None:
    from chirho_mediation.report.files import check_folder

    check_folder(arguments.out, ["report.html", "config.yaml"])
    page = _fitted(arguments).report(arguments.out, refit=not arguments.no_refit)
    print(json.dumps({"report": str(page)}) if arguments.json else f"Wrote {page}")


def _identify(arguments: Namespace) -> None:
    result = cm.identify(arguments.graph, arguments.treatment, arguments.outcome, arguments.mediators)
    _show(result, arguments)


def _effect(arguments: Namespace) -> None:
    result = _run(arguments, EffectOptions)
    if arguments.report:
        print(f"Wrote {result.report(arguments.report)}", file=sys.stderr)


def _attribute(arguments: Namespace) -> None:
    _show(cm.attribute(**given_options(arguments, AttributionOptions)), arguments)


def _run(arguments: Namespace, kind: type[Checked] = Options) -> Any:
    if arguments.out:
        from chirho_mediation.report.files import FIT_FILE, RESULT_FILES, check_folder

        check_folder(arguments.out, RESULT_FILES)
    result = _fitted(arguments, kind)
    try:
        _show(result, arguments)
    finally:  # a pipe that closes early must not cost the fit
        if arguments.out:
            result.write(arguments.out)
    if arguments.out:
        print(
            f"Wrote {arguments.out}. Its {FIT_FILE} holds every row of the model's columns, so share it only as "
            "you would share the data. The other files hold summaries.",
            file=sys.stderr,
        )
    return result


def _example(arguments: Namespace) -> None:
    _run(Namespace(file=example_config(arguments.name), **vars(arguments)))


def _show(result: Any, arguments: Namespace) -> None:
    if arguments.json:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    elif getattr(arguments, "details", False):
        print(result.details())
    else:  # the summary points to a method, which here is a flag
        print(str(result).replace("\ndetails()", "\n--details"))
