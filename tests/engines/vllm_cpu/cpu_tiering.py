"""vLLM's tiering spec with plain copies for its device transfers, since the stock one refuses a CPU."""

import ctypes

import numpy as np
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class CpuTieringSpec(TieringOffloadingSpec):
    def get_worker(self, kv_caches):
        region = SharedOffloadRegion(
            engine_id=self._engine_id,
            num_chunks=self.num_chunks,
            rank=0,
            kv_bytes_per_chunk=self.kv_bytes_per_chunk,
            cpu_page_size=self.cpu_page_size_per_worker,
        )
        return CopyingWorker(kv_caches, region)


class CopyingWorker(OffloadingWorker):
    """For one cache group, and chunks of one block."""

    def __init__(self, kv_caches, region):
        (references,) = kv_caches.group_data_refs
        self._tensors = [kv_caches.tensors[each.tensor_idx].tensor for each in references]
        self._rows = [region.create_next_worker_view(each.page_size_bytes) for each in references]
        self._region, self._finished = region, []

    def submit_store(self, job_id, device, host):
        return self._copy(job_id, device, host, to_host=True)

    def submit_load(self, job_id, host, device, expedited=False):
        return self._copy(job_id, device, host, to_host=False)

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        """Every copy has ended by the time that it is submitted."""

    def shutdown(self):
        self._rows.clear()
        self._region.cleanup()

    def _copy(self, job_id, device, host, to_host):
        if hasattr(device, "ptrs"):  # 0.35 gives addresses, and 0.33 block numbers.
            addresses = np.reshape(device.ptrs, (len(self._rows), -1)).tolist()
        else:
            addresses = [[each[block].data_ptr() for block in device.block_ids] for each in self._tensors]
        for rows, blocks in zip(self._rows, addresses, strict=True):
            for chunk, block in zip(host.chunk_ids, blocks, strict=True):
                ends = rows[chunk].data_ptr(), block
                ctypes.memmove(*(ends if to_host else ends[::-1]), rows.shape[1])
        self._finished.append(TransferResult(job_id, success=True))
        return True
