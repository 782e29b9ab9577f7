"""The conversion of TorchRec's collections. It does not import TorchRec, which is optional."""

import sys

from torch import nn


def convert_collection(module: nn.Module) -> None:
    """Makes `module`, if it is one of TorchRec's collections, look up its converted tables in one native call.

    A subclass keeps its class, and so calls the module of each table.
    """
    if "torchrec" not in sys.modules:
        return
    from ._torchrec import COLLECTION_CLASSES

    if collection_class := COLLECTION_CLASSES.get(type(module)):
        module.__class__ = collection_class
