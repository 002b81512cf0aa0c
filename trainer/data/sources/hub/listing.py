"""Resolve a data set on the Hugging Face Hub to its files, at one commit.

`datasets` only lists the files, and podctl reads them itself. The saved state of a streaming data set has
lost records on resume.
"""

from huggingface_hub import HfApi, HfFileSystem, errors

from trainer.data.sources.data_file import HUB_PREFIX, DataFile, remote_file
from trainer.data.sources.hub.errors import TIMEOUT_SECONDS, answers_in, pause_at_start
from trainer.spec.errors import RequestError, WorkError, suggest, summary
from trainer.spec.faults import causes
from trainer.spec.recipe.data import Source
from trainer.spec.recipe.model_folders import TOKEN_HINT
from trainer.spec.retrying import with_retries


def list_hub_files(source: Source) -> list[DataFile]:
    name = source.label
    try:
        return with_retries(lambda: _list_files(source), name, pause_at_start)
    except errors.RevisionNotFoundError:
        raise RequestError(f"The data set {name} has no revision '{source.revision}'.") from None
    except RequestError:
        raise
    except Exception as error:  # `datasets` wraps the HTTP client's errors in several of its own.
        statuses = {answer.status_code for answer in answers_in(error)}
        if statuses & {401, 403} or any(isinstance(e, errors.RepositoryNotFoundError) for e in causes(error)):
            raise RequestError(
                f"The data set {name} is not on the Hub, or is private or gated.",
                hint=f"Check the name. {TOKEN_HINT}",
            ) from None
        if "scripts are no longer supported" in str(error):  # a plain RuntimeError
            raise RequestError(
                f"The data set {name} is a loading script, which podctl does not run.",
                hint="If the Hub has converted it, set `revision: refs/convert/parquet` and `data_files`. "
                "Or name the files that the script downloads, with `files:`.",
            ) from None
        if isinstance(error, ValueError | FileNotFoundError):
            raise RequestError(
                f"The data set {name}: {error}", hint="Check hf, config and data_files in the recipe."
            ) from None
        raise WorkError(
            f"Cannot list the data set {name}: {summary(error)}.", hint="Check that the Hub can be reached."
        ) from error


def _list_files(source: Source) -> list[DataFile]:
    import datasets  # takes seconds, and only one process of a run needs it

    datasets.disable_progress_bars()
    # Both of these call services other than the Hub, which a mirror or a private network lacks.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False
    name = source.label
    commit = HfApi().dataset_info(name, revision=source.revision, timeout=TIMEOUT_SECONDS).sha
    builder = datasets.load_dataset_builder(
        f"{HUB_PREFIX}{name}",
        source.config,
        revision=commit,
        data_files=source.data_files and {source.split: source.data_files},
    )
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    if source.split not in splits:
        raise RequestError(
            f"The data set {name} has no split '{source.split}'.",
            hint=suggest(source.split, splits, "splits"),
        )
    filesystem = HfFileSystem()
    return [remote_file(url, filesystem.size(url)) for url in sorted(set(splits[source.split]))]
