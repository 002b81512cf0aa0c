"""Select the data among the files that a `files` source matches. Each module detects one kind of folder."""

from trainer.data.sources.folders import hub_repository, prepared, saved_dataset, splits, table
from trainer.data.sources.folders.selection import Selection


def select(selection: Selection) -> None:
    """Run the most specific detector first, since a repository may hold a saved data set or a table."""
    for detector in (prepared, saved_dataset, table, hub_repository):
        detector.classify_files(selection)
    splits.keep_one(selection)
