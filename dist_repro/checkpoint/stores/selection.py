"""Chooses the kind of store that a folder needs."""

from dist_repro.checkpoint.stores.base import Store
from dist_repro.checkpoint.stores.disk import DiskStore
from dist_repro.checkpoint.stores.object_store import ObjectStore
from dist_repro.storage.folders import Folder


def store_in(home: Folder) -> Store:
    return ObjectStore(home) if home.remote else DiskStore(home)
