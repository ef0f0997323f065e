from gd2po_trl.runs.layout import completions_file  # noqa: F401 (the trainer still imports it from here)
