"""Which of the files that a `files` source matches are its data. One module for each writer of folders."""

from trainer.data.sources.folders import hub_repository, prepared, saved_dataset, splits, table
from trainer.data.sources.folders.selection import Selection


def select(selection: Selection) -> None:
    """What knows a file best comes first: a repository may hold a saved data set, or a table."""
    for writer in (prepared, saved_dataset, table, hub_repository):
        writer.sort_files(selection)
    splits.keep_one(selection)
