"""`gd2po dashboard`: saves a wandb workspace with GD²PO's charts."""

import argparse

from gd2po_trl.common.messages import UserError, first_line, safe_cause
from gd2po_trl.reporting.wandb_run import build_workspace


def run(options: argparse.Namespace) -> None:
    try:
        workspace = build_workspace(options.entity, options.project, options.name).save()
    except UserError:
        raise
    except Exception as error:  # wandb's own errors, and those of its HTTP library
        raise UserError(
            f"Cannot save the workspace to {options.entity}/{options.project}: {first_line(error)}"
        ) from safe_cause(error)
    print(f"Saved the workspace: {workspace.url}")
