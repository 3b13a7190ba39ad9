"""From a whole job to its servers, through a folder.

`saving` and `loading` are the two ends. `listing` says which exports a folder has, `contents` what is in one,
and `runs` how its rows are stored.
"""

from evictd_worker.distributed.exports.listing import ExportReport
from evictd_worker.distributed.exports.loading import between_exports, load_export
from evictd_worker.distributed.exports.saving import save_export

__all__ = ["ExportReport", "between_exports", "load_export", "save_export"]
