"""Resolve a Hugging Face data set to files at one commit. Only the listing is fetched."""

import datasets
from huggingface_hub import HfApi, HfFileSystem, errors

from trainer.data.storage import DataFile, remote_file
from trainer.spec.errors import RequestError, WorkError, suggest
from trainer.spec.recipe import Source


def list_hub_files(source: Source) -> list[DataFile]:
    name = source.label
    datasets.disable_progress_bars()
    # Both of these call services other than the Hub, which a mirror or a private network lacks.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False
    try:
        commit = HfApi().dataset_info(name, revision=source.revision, timeout=60).sha
        builder = datasets.load_dataset_builder(f"hf://datasets/{name}", source.config, revision=commit)
        splits = {str(split): urls for split, urls in builder.config.data_files.items()}
        if source.split not in splits:
            raise RequestError(
                f"The data set {name} has no split '{source.split}'.",
                hint=suggest(source.split, splits, "splits"),
            )
        filesystem = HfFileSystem()
        return [remote_file(url, filesystem.size(url)) for url in sorted(splits[source.split])]
    except errors.RevisionNotFoundError:
        raise RequestError(f"The data set {name} has no revision '{source.revision}'.") from None
    except (errors.RepositoryNotFoundError, datasets.exceptions.DatasetNotFoundError):
        raise RequestError(
            f"The data set {name} is not on the Hub, or is private or gated.",
            hint="Check the name. For a private or gated one, set HF_TOKEN where you run podctl.",
        ) from None
    except (ValueError, FileNotFoundError) as error:
        raise RequestError(
            f"The data set {name}: {error}", hint="Check hf and config in the recipe."
        ) from None
    except RequestError:
        raise
    except Exception as error:  # The HTTP client's errors share no base class with the others.
        raise WorkError(
            f"Cannot list the data set {name}: {error}", hint="Check that the workers can reach the Hub."
        ) from error
