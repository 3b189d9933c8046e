"""Lets SGLang's published wheel run on a CPU. Every process of the engine imports this as it starts.

It stands in for what needs CUDA. The scheduler, the caches and the pools are SGLang's own.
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


def load_after_a_gate(load):
    """While a named pipe exists, a load waits there, so that a test can act between lookup and copy."""

    def gated(*arguments, **options):
        if os.path.exists(gate := os.environ.get("LOAD_GATE", "")):
            with open(gate) as pipe:
                pipe.read()
        return load(*arguments, **options)

    return gated


def load_missing(load):
    """While a file exists, the second rank asks for pages that no node has."""

    def missing(self, hashes, *arguments, **options):
        if (
            os.path.exists(os.environ.get("FAIL_SECOND_RANK_IF", ""))
            and sys.modules["torch"].distributed.get_rank()
        ):
            hashes = [each[::-1] for each in hashes]
        return load(self, hashes, *arguments, **options)

    return missing


def add_controls(client):
    client.Cache.store = store_altered(client.Cache.store)
    client.Cache.load = load_after_a_gate(load_missing(client.Cache.load))


def always_fork(multiprocessing):
    """SGLang spawns for CUDA's sake, and each process would take as long again to import it."""
    set_start_method = multiprocessing.set_start_method
    multiprocessing.set_start_method = lambda *_, **__: set_start_method("fork", force=True)


def read_window_slots(module):
    """The plain attention backend writes a window's KV to the window's own slots, but reads the full ones."""

    def translated(attend):
        def attend_in_window(self, query, output, keys, values, slots, *arguments, **options):
            if self.use_sliding_window_kv_pool and options["sliding_window_size"]:
                if hasattr(self, "runner_ids"):
                    slots = self.runner_ids.ids_in(module.IdSpaceKind.SLIDING_WINDOW, slots.long())
                else:
                    slots = self.token_to_kv_pool.translate_loc_from_full_to_swa(slots.long())
            return attend(self, query, output, keys, values, slots, *arguments, **options)

        return attend_in_window

    backend = module.TorchNativeAttnBackend
    backend._run_sdpa_forward_extend = translated(backend._run_sdpa_forward_extend)
    backend._run_sdpa_forward_decode = translated(backend._run_sdpa_forward_decode)


def rename_gemma(module):
    """SGLang gives Gemma 2 no window pool, by name. The models that get one need GPU kernels."""
    module.EntryClass = type("WindowedForCausalLM", (module.Gemma2ForCausalLM,), {})


def attend_to_latents(module):
    """The plain attention backend reads only the pool, which holds MLA's latents and not its heads."""
    module.AttentionBackendRegistry.register("torch_native", module._dispatch_mla_subtype)


def without_pinning(module):
    """LoRA pins its small tensors whatever the device."""

    def unpinned(make):
        return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)

    names = ("tensor", "zeros")
    module.torch = torch = ModuleType("torch")
    vars(torch).update(vars(sys.modules["torch"]))
    vars(torch).update({name: unpinned(getattr(torch, name)) for name in names})
    torch.Tensor.pin_memory = lambda tensor: tensor


PATCHES = {
    "sglang.srt.lora.layers": without_pinning,
    "sglang.srt.lora.backend.torch_backend": without_pinning,
    "sglang.srt.models.deepseek_common.attention_backend_handler": attend_to_latents,
    "sglang.srt.layers.attention.torch_native_backend": read_window_slots,
    "sglang.srt.models.gemma2": rename_gemma,
    "multiprocessing": always_fork,
    "sglang.srt.mem_cache.pool_host.common": lambda it: setattr(
        it, "_cuda_host_register", lambda *_, **__: None
    ),
    # HiCache refuses to start with under 10 GiB free, and these pools take 200 MB.
    "sglang.srt.mem_cache.pool_host.base": lambda it: setattr(it, "HICACHE_HOST_MEMORY_RESERVE_BYTES", 0),
    "sglang.srt.mem_cache.pool_host.mha": lambda it: setattr(it, "transfer_kv_direct", copy_rows),
    "sglang.srt.mem_cache.pool_host.mla": lambda it: setattr(it, "transfer_kv_direct", copy_rows),
    "kvrouterd_client": add_controls,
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
