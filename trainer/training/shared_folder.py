"""Check that every worker can write to the checkpoint folder, and sees the same one."""

import secrets

from etils import epath

from trainer.runtime.cluster import Cluster
from trainer.spec.errors import PassingError, RequestError, unshared_folder_error


def check_shared_folder(folder: epath.Path, cluster: Cluster) -> None:
    """Every process writes a file, and must then see the leader's."""
    token = cluster.broadcast(lambda: secrets.token_hex(8))

    def marker(worker: int) -> epath.Path:
        # The file goes beside the run's folder, so that a refused run does not create that folder.
        return folder.parent / f".podctl-check-{token}-{worker}"

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        marker(cluster.worker).write_text("")
    except PassingError:
        raise
    except Exception as error:  # Each storage back end has errors of its own.
        raise RequestError(
            f"Cannot write to the checkpoint folder {folder.parent}: {error}",
            hint="Check its permissions, or choose another with --storage.",
        ) from None
    workers = cluster.gather(cluster.worker)
    cannot_see = cluster.gather(not marker(workers[0]).exists())
    marker(cluster.worker).unlink(missing_ok=True)  # The removal may be retried after it succeeded.
    if any(cannot_see):
        raise unshared_folder_error(str(folder.parent), workers[cannot_see.index(True)], workers[0])
