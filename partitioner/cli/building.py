"""The commands that make, show and export bundles."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import partitioner
from partitioner.cli import flags, outputs
from partitioner.errors import GateError
from partitioner.options import Options
from partitioner.report.text import printable
from partitioner.shapes.range_errors import spelt_as

if TYPE_CHECKING:
    from partitioner.bundle.format import Plan

_COUNT = click.IntRange(1)


def _show(plan: Plan, as_json: bool, *, blocks: bool = False) -> None:
    from partitioner.report.summary import print_plan

    if as_json:
        for note in plan.notes:
            click.echo(printable(f"note: {note}"), err=True)
        click.echo(plan.to_json().encode())
    else:
        print_plan(plan, blocks=blocks)


def _make_plan(
    make: Callable[[Options], Plan], given: dict[str, Any], as_json: bool, *, blocks: bool
) -> int:
    """Plan or build, show the plan, and return the exit status."""
    options = Options.of(flags.keywords(given))
    try:
        with spelt_as(flags.spelling(), options):
            _show(make(options), as_json, blocks=blocks)
    except GateError as error:
        _show(error.plan, as_json, blocks=blocks)
        click.echo("\n".join(map(printable, f"failed: {error}".split("\n"))), err=True)
        return 1
    return 0


@click.command(cls=flags.GroupedHelp)
@click.argument("model")
@flags.planner
@flags.as_json
def plan(model: str, as_json: bool, **options: Any) -> int:
    """Show where each node would run, without building engines."""
    from partitioner.api import plan_with

    return _make_plan(partial(plan_with, model), options, as_json, blocks=True)


@click.command(cls=flags.GroupedHelp)
@click.argument("model")
@click.option("--output", "-o", required=True, metavar="BUNDLE", help="The folder to write.")
@flags.planner
@flags.as_json
def build(model: str, output: str, as_json: bool, **options: Any) -> int:
    """Partition a model, build its engines, and write a bundle."""
    from partitioner.api import build_with

    return _make_plan(partial(build_with, model, output), options, as_json, blocks=False)


@click.command(cls=flags.GroupedHelp)
@click.argument("bundle")
@flags.builder
def rebuild(bundle: str, **options: Any) -> None:
    """Make a bundle's engines again, for this TensorRT and GPU."""
    _show(partitioner.rebuild(bundle, **options), as_json=False)


@click.command()
@click.argument("bundle")
@flags.as_json
@click.option(
    "--html", metavar="FILE", help="Also write a report that opens in a browser, offline."
)
@click.option(
    "--times", metavar="FILE", help="With --html: the output of `bench --json`, to show on blocks."
)
def inspect(bundle: str, as_json: bool, html: str | None, times: str | None) -> None:
    """Show a bundle's blocks, and why each CPU node is there."""
    from partitioner.bundle.reader import Bundle
    from partitioner.measure.results import read_results
    from partitioner.report.page import render
    from partitioner.report.summary import print_origin

    if times is not None and not html:
        raise click.UsageError("--times applies only with --html")
    outputs.check_target(html, outputs.is_report, bundle, times)
    opened = Bundle(bundle)
    measured = None if times is None else read_results(times, opened.plan)
    opened.record_sizes()
    if html:
        page = render(opened.plan, opened.path.name, measured)
        outputs.write_file(html, outputs.is_report, lambda path: path.write_text(page, "utf-8"))
    if not as_json:
        print_origin(opened.plan)
    _show(opened.plan, as_json, blocks=True)


@click.command()
@click.argument("old")
@click.argument("new")
@flags.as_json
def diff(old: str, new: str, as_json: bool) -> int:
    """Show which nodes have moved between two plans, and why.

    Each is a bundle, or the output of `plan --json`. The exit status is 1 if a node has moved.
    """
    from partitioner.report.plan_diff import compare_plans, load_plan

    changes = compare_plans(load_plan(old), load_plan(new))
    click.echo(
        changes.to_json().encode() if as_json else "\n".join(map(printable, changes.lines()))
    )
    return 1 if changes.moves else 0


@click.command()
@click.argument("bundle")
@click.option("--format", "kind", type=click.Choice(["triton", "epcontext"]), required=True)
@click.option("--output", "-o", required=True, metavar="FOLDER", help="The folder to write.")
@click.option("--name", help="Triton: the model's name.  [default: the bundle's]")
@click.option(
    "--instances", type=_COUNT, metavar="N", help="Triton: instances per GPU.  [default: 1]"
)
@click.option(
    "--instance-kind",
    type=click.Choice(["auto", "gpu", "cpu"]),
    help="Triton: where instances run.  [default: auto]",
)
@click.option(
    "--max-batch-size", type=_COUNT, metavar="N", help="Triton: turn on dynamic batching."
)
def export(bundle: str, kind: str, output: str, **triton: Any) -> None:
    """Write a Triton model repository, or ONNX with EPContext nodes."""
    from partitioner.bundle.reader import Bundle
    from partitioner.export.epcontext import export_epcontext
    from partitioner.export.triton import export_triton

    triton_options = {name: value for name, value in triton.items() if value is not None}
    if kind == "triton":
        written = export_triton(Bundle(bundle), output, **triton_options)
    elif triton_options:
        flag = min(triton_options).replace("_", "-")
        raise click.UsageError(f"--{flag} applies only to --format triton")
    else:
        written = export_epcontext(Bundle(bundle), output)
    click.echo(printable(f"Wrote {written}"))


COMMANDS = [plan, build, rebuild, inspect, diff, export]
