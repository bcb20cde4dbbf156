"""Try the gate's properties on a random sample of mutants, and rewrite the tables in the manual.

python -m experiments.mutation run
"""

from __future__ import annotations

import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from experiments.mutation import page, scope
from worldlemma import gate
from worldlemma._core.errors import InputError
from worldlemma._core.storage import read_json, write_file, write_json
from worldlemma.cli._terminal import Seed, SkipProperties, new_app, progress_bar, run_app

app = new_app("The gate's properties against mutants of the mathematical modules.")


@app.command()
def run(
    count: Annotated[int, typer.Option(min=1, help="Mutants to draw.")] = 300,
    seed: Seed = 2,
    work: Annotated[Path, typer.Option(help="Keeps finished trials.")] = Path("out/mutation"),
    out: Annotated[Path, typer.Option(help="The result.")] = page.COMMITTED,
    skip_properties: SkipProperties = False,
) -> None:
    """Run the properties once, which they must pass, and then on each mutant. It can resume."""
    try:
        from experiments.mutation import mutants, trials
    except ModuleNotFoundError as error:
        raise InputError(f"The study needs {error.name}. Run it with `tox -e mutation`.") from error

    planted = {name: _planted(name, **fault) for name, fault in _faults().items()}
    every = [each for module in scope.MODULES for each in mutants.mutants_of(scope.PACKAGE, module)]
    included = [each for each in every if not scope.is_left_out(each.module, each.function)]
    sample, setting = mutants.draw(included, count, seed), gate.Setting.current(scope.CHECKOUT)
    folder = work / setting.source[:16]

    def kept(name: str, find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if not (path := folder / f"{name}.json").exists():
            found = find()
            if gate.Setting.current(scope.CHECKOUT) != setting:
                raise InputError("The source changed during the study. Run it again.")
            write_json(path, {"format": 1, "found": found})
        return dict(read_json(path, newest_format=1)["found"])

    def study(suite: trials.Suite) -> dict[str, Any]:
        def of_fault(name: str, module: str, line: int, source: str) -> dict[str, Any]:
            key = f"fault-{mutants.digest(source)[:10]}"
            return {"name": name} | kept(key, lambda: suite.trial(module, line, source))

        def of_mutant(mutant: mutants.Mutant) -> dict[str, Any]:
            def find() -> dict[str, Any]:
                return mutant.about() | suite.trial(mutant.module, mutant.line, mutant.source)

            return kept(mutant.id, find) | {"area": scope.MODULES[mutant.module]}

        modules = list(scope.MODULES)
        survey = kept(f"survey-{mutants.digest(str(modules))[:8]}", lambda: suite.survey(modules))
        if survey["failing"] and not skip_properties:
            raise InputError(
                f"{survey['failing'][0]} fails without any mutant. Fix it, or pass "
                "--skip-properties to go on with the tests that pass, which the result will record."
            )
        suite.prepare(survey)
        faults, rows = [of_fault(name, *fault) for name, fault in planted.items()], []
        with progress_bar() as progress:
            for done, mutant in enumerate(sample):
                progress("Mutants", done, len(sample))
                rows.append(of_mutant(mutant))
        cost = {"tests": len(survey["tests"]), "cpu_seconds": round(survey["seconds"])}
        return {"suite": cost, "failing": survey["failing"], "faults": faults, "mutants": rows}

    result = {
        "format": 1,
        "source": setting.source,
        "libraries": setting.libraries | {"mutmut": mutants.VERSION},
        "seed": seed,
        "population": Counter(scope.MODULES[each.module] for each in included),
        "left_out": len(every) - len(included),
    } | trials.with_suite(scope.CHECKOUT / gate.SUITE, scope.PACKAGE, study)
    write_json(out, result)
    print(page.tables(result)["summary"])


@app.command()
def publish() -> None:
    """Bring the manual's tables up to date with result.json and survivors.toml."""
    write_file(page.PAGE, page.filled_page())


def _faults() -> dict[str, dict[str, str]]:
    return tomllib.loads(scope.FAULTS.read_text("utf-8"))


def _planted(name: str, module: str, old: str, new: str) -> tuple[str, int, str]:
    """The module, the line and the faulty source."""
    source = (scope.PACKAGE / module).read_text("utf-8")
    if source.count(old) != 1:
        raise InputError(
            f"{module} has changed. Say in {scope.FAULTS} how to plant {name!r} there now."
        )
    return module, 1 + source.count("\n", 0, source.index(old)), source.replace(old, new)


if __name__ == "__main__":
    run_app(app, "python -m experiments.mutation")
