"""Table names from module paths. Torch's modules do not know their parents, so a registration hook records them."""

import itertools
import weakref
import zlib
from collections.abc import Container, Iterator

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from ._private import is_wrapper_attribute

# A table's name has at most 128 bytes, and this limit reserves some for suffixes.
_MAX_PATH_BYTES = 104

# Maps a module to weak references to the modules in which it was registered, in that order.
_parents = WeakIdKeyDictionary()


def _record_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not torch.compiler.is_compiling() and child is not None:
        live_parents = [reference for reference in _parents.get(child, ()) if reference() is not None]
        _parents[child] = [*live_parents, weakref.ref(parent)]


register_module_module_registration_hook(_record_parent)


def _find_parent(module: nn.Module) -> tuple[nn.Module, str] | None:
    """Returns the first module that still contains `module`, and the attribute that holds it."""
    for reference in _parents.get(module, ()):
        if (parent := reference()) is not None:
            for name, child in parent.named_children():
                if child is module:
                    return parent, name
    return None


def find_root(module: nn.Module) -> tuple[nn.Module, str]:
    """Returns the outermost module that contains `module`, and the path from it. The path omits wrappers."""
    names, visited_ids = [], {id(module)}
    while (link := _find_parent(module)) is not None and id(link[0]) not in visited_ids:
        module, name = link
        visited_ids.add(id(module))
        if not is_wrapper_attribute(module, name):
            names.append(name)
    return module, ".".join(reversed(names))


def find_numbered_name(reserved_names: Container[str], start: int) -> str:
    """Returns the first name `embedding-N`, from N = `start`, that is not in `reserved_names`."""
    names = (f"embedding-{number}" for number in itertools.count(start))
    return next(name for name in names if name not in reserved_names)


def generate_path_names(path: str) -> Iterator[str]:
    """Yields the names for a table at `path`, in order of preference: `path`, `path#2`, `path#3`, ..."""
    if len(encoded_path := path.encode()) > _MAX_PATH_BYTES:
        path = f"{zlib.crc32(encoded_path):08x}.{encoded_path[9 - _MAX_PATH_BYTES :].decode(errors='ignore')}"
    yield path
    yield from (f"{path}#{number}" for number in itertools.count(2))
