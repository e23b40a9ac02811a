"""A report as one more wandb run, and a saved workspace view that groups the runs by arm."""

import hashlib
import time
from pathlib import Path
from typing import Any

from common.errors import UserError

from analyze.compare.runs import Run
from analyze.output.page import Section
from analyze.output.tables import Table, format_value
from runs.wandb_log import HEADLINE_KEYS, get_wandb_group, start_wandb_run

JOB_TYPE = "comparison"


def send_report(runs: list[Run], sections: list[Section], summary: Table, directory: Path) -> None:
    """Send the tables of `sections`, their figures in `directory`, and the numbers of `summary`."""
    import wandb

    project, group = runs[0].config.wandb_project, get_wandb_group(runs[0].config)
    content: dict[str, Any] = {"tables/summary_csv": wandb.Table(list(summary[0]), summary[1:])}
    for section in sections:
        for name, (header, *rows) in section.tables.items():
            cells = [list(map(format_value, row)) for row in rows]
            content[f"tables/{name}"] = wandb.Table(list(header), cells)
        for name in section.figures:
            path = str(directory / f"{name}.png")
            content[f"figures/{name}"] = wandb.Image(path, caption=section.title)
    # With one id for each project and group, a later report replaces the earlier one.
    run_id = hashlib.sha256(f"{JOB_TYPE} {project} {group}".encode()).hexdigest()[:12]
    try:
        with start_wandb_run(run_id, project, group, job_type=JOB_TYPE, name=JOB_TYPE) as run:
            for key in dict(run.summary).keys() - content.keys():
                if key.startswith(("tables/", "figures/")):
                    del run.summary[key]
            run.log(content, step=int(time.time()))  # wandb drops a step that is not the highest
            print(f"logged the comparison in the wandb project {project}, group {group}")
            if not run.offline:
                url = run.summary.get("workspace_url") or save_workspace(run.entity, project, group)
                if url:
                    run.summary["workspace_url"] = url
                    print(f"workspace: {url}")
    except wandb.Error as error:
        raise UserError(f"wandb failed ({error}); the report in {directory} is complete") from None


def save_workspace(entity: str, project: str, group: str) -> str:
    """Save a view of `group` by arm and return its URL, or report a failure and return ""."""
    try:
        from wandb_workspaces import workspaces
        from wandb_workspaces.reports.v2 import LinePlot

        panels: Any = [LinePlot(title=key, x="tokens", y=[key]) for key in HEADLINE_KEYS]
        filters: Any = [
            workspaces.Metric("Group") == group,
            workspaces.Metric("JobType") != JOB_TYPE,
        ]
        workspace = workspaces.Workspace(
            entity=entity,
            project=project,
            name="Arms",
            sections=[
                workspaces.Section(name="Headline", panels=panels, is_open=True, pinned=True)
            ],
            settings=workspaces.WorkspaceSettings(x_axis="tokens"),
            runset_settings=workspaces.RunsetSettings(
                filters=filters, groupby=[workspaces.Config("arm")]
            ),
            auto_generate_panels=True,
        )
        return workspace.save().url
    except Exception as error:  # its API is in preview, and the view is only a convenience
        print(f"could not save the workspace view ({type(error).__name__}: {error})")
        return ""
