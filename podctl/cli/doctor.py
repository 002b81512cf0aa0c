import dataclasses
from typing import Annotated

import typer

from podctl.cli.options import AsJson, PodOption, Project, Workers, Yes, Zone, choose_pod, choose_workers
from podctl.views import console


def doctor(
    pod: PodOption = None,
    workers: Workers = None,
    fix: Annotated[
        bool, typer.Option("--fix", help="End the processes that hold the TPU, and clear a stale lock.")
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Check each worker, and say how to fix what is wrong.

    It checks logins, free disk (under 2 GiB is a problem, and under 10 a warning), clocks, versions, the
    network between workers, and who holds the TPU. A problem makes the exit status 1.

    --fix needs the pod to be named, and asks first only on a terminal. It leaves a live podctl run alone, and
    never uses sudo. On a worker that is a container, $PODCTL_SYSTEM_ROOT says where the machine's /dev, /sys
    and /tmp are mounted.

    Examples:
        podctl doctor --pod my-v6e --fix
    """
    from podctl.remote.agents.fleet import Fleet
    from podctl.remote.doctor.checks import Doctor
    from podctl.remote.doctor.findings import describe_holder
    from podctl.views.lists import findings_view

    target = choose_pod(pod, zone, project, may_guess=not fix)
    say = console.note if as_json else console.say
    with Fleet(target.workers()) as fleet:
        examiner = Doctor(target, fleet, choose_workers(workers, len(fleet.workers)))
        findings = examiner.examine()
        if fix:
            holder_lines = [
                f"  worker {index}: {describe_holder(holder)}, which holds {holder['path']}"
                for index, holders in examiner.holders_to_end().items()
                for holder in holders
            ]
            if holder_lines:
                say("\n".join(["These processes will be ended:", *holder_lines]))
                if not yes and console.is_interactive():
                    typer.confirm("End them?", abort=True, err=True)
            actions = examiner.fix()
            say("\n".join(actions) or "There was nothing for --fix to do.")
            findings = examiner.examine() if actions else findings
    if as_json:
        console.print_json([dataclasses.asdict(finding) for finding in findings])
    else:
        console.out().print(findings_view(findings), soft_wrap=True)
    if any(finding.level == "problem" for finding in findings):
        raise typer.Exit(1)
