"""Methods that tests call in vLLM's workers, through /collective_rpc."""

import os

import torch


def accept_integer_masks():
    """Triton's interpreter broadcasts a scalar comparison as integers, and then refuses it as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, tl

    load = InterpreterBuilder.create_masked_load

    def load_with_boolean_mask(builder, pointers, mask, *arguments):
        return load(builder, pointers, TensorHandle(mask.data.astype(bool), tl.int1), *arguments)

    InterpreterBuilder.create_masked_load = load_with_boolean_mask


if os.environ.get("TRITON_INTERPRET"):
    accept_integer_masks()


class Extension:
    def zero_kv(self):
        for tensor in self.model_runner.kv_caches:
            tensor.detach().numpy().fill(0)

    def save_kv(self, path):
        """One row for each block, with all layers: the drafter's too."""
        torch.save(torch.cat([tensor.flatten(1) for tensor in self.model_runner.kv_caches], 1), path)

    def prepare_pipeline(self):
        """0.33 allocates these in a warm-up that it skips on a CPU in eager mode."""
        runner = self.model_runner
        if runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=runner.dtype, device=runner.device
            )
