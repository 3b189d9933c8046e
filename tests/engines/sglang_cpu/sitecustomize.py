"""Lets SGLang's published wheel run on a CPU. Every process of the engine imports this as it starts.

It stands in for what needs CUDA. The scheduler, the caches, the pools and the model are SGLang's own.
"""

import os
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

# Two wheels that are built against CUDA, and a module that calls one on import. Their names raise if called.
ABSENT = ("sgl_kernel.", "torchvision.", "sglang.srt.multimodal.exact_gpu_image_preprocess.")


class Absent(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"{cls.__name__} needs a GPU")


class AbsentModule(ModuleType):
    __getattr__ = Absent.__getattr__


def copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def store_altered(store):
    """The control: while a file exists, every page is stored with the KV of the first."""

    def altered(self, hashes, slots, *arguments):
        if os.path.exists(os.environ.get("ALTER_KV_IF", "")):
            slots = [[int(each[0])] * len(each) for each in slots]
        return store(self, hashes, slots, *arguments)

    return altered


def always_fork(multiprocessing):
    """SGLang spawns for CUDA's sake, and each process would take as long again to import it."""
    set_start_method = multiprocessing.set_start_method
    multiprocessing.set_start_method = lambda *_, **__: set_start_method("fork", force=True)


PATCHES = {
    "multiprocessing": always_fork,
    "sglang.srt.mem_cache.pool_host.common": lambda it: setattr(
        it, "_cuda_host_register", lambda *_, **__: None
    ),
    "sglang.srt.mem_cache.pool_host.mha": lambda it: setattr(it, "transfer_kv_direct", copy_rows),
    "kvrouterd_client": lambda it: setattr(it.Cache, "store", store_altered(it.Cache.store)),
}


class Shims(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        if f"{name}.".startswith(ABSENT):
            # transformers asks before it imports, and does well without.
            only_asking = sys._getframe(2).f_code.co_name == "find_spec"
            return None if only_asking else ModuleSpec(name, self, is_package=True)
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec

    def create_module(self, spec):
        return AbsentModule(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Shims())
