"""Where blobs live. A store only moves bytes and classifies errors."""

from coatcheck_stores.errors import (
    BlobMissingError,
    StoreConfigError,
    StoreDeniedError,
    StoreError,
    StoreFullError,
    StoreUnavailableError,
)
from coatcheck_stores.interface import BLOB_KEY, MARKER_NAME, Store, StoredObject, Writer
from coatcheck_stores.urls import open_store

__all__ = [
    "BLOB_KEY",
    "MARKER_NAME",
    "BlobMissingError",
    "Store",
    "StoreConfigError",
    "StoreDeniedError",
    "StoreError",
    "StoreFullError",
    "StoreUnavailableError",
    "StoredObject",
    "Writer",
    "open_store",
]
