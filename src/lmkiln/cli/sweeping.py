"""`lmkiln sweep`."""

from pathlib import Path

from lmkiln.cli import flags
from lmkiln.cli.options import keywords
from lmkiln.cli.outcomes import quietly
from lmkiln.terminal import say, show


def sweep(
    data: flags.Data,
    /,
    *,
    out: Path,
    grid: list[str] | None = None,
    seeds: int = 1,
    halving: bool = False,
    jobs: int | None = None,
    recipe: flags.Recipe = None,
    val: flags.Val = None,
    training: flags.Training = flags.TRAINING,
    preparing: flags.Preparing = flags.PREPARING,
    reading: flags.Reading = flags.READING,
    set: flags.Set = None,
    json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Train each combination of some settings on the same tokens, and rank them.

    Parameters
    ----------
    out
        The folder for all its runs. The same command again resumes it, and the grid may grow.
    grid
        KEY=A,B: a flag's name or a setting's key, and its values. May be repeated. By default none.
    seeds
        Runs for each combination.
    halving
        Stop the worse half of the combinations early, again and again, until two are left.
    jobs
        Runs at a time. By default one for each GPU, or for each core that memory allows.
    """
    from lmkiln.api.sweep import ranked_sweep
    from lmkiln.reports.tables import as_text
    from lmkiln.sweeps.grid import parse_grid

    given = keywords(training, preparing, reading) | {"set": flags.overrides(set)}
    options = {"seeds": seeds, "jobs": jobs, "halving": halving}
    with quietly(quiet):
        ranking = ranked_sweep(data, out, parse_grid(grid or []), options, recipe, val, given)
        rows = ranking.rows()
        notes = [*ranking.verdict(), "To train it on a larger budget:", f"  {rows[0]['command']}"]
        if json:
            say("\n".join(notes))
            for row in rows:
                flags.print_json(row)
        else:
            show(["\n".join([as_text(rows), "", *notes])])
