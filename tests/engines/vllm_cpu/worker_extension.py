"""Methods that tests call in vLLM's workers, through /collective_rpc."""


class Extension:
    def zero_kv(self):
        for tensor in self.model_runner.kv_caches:
            tensor.detach().numpy().fill(0)

    def prepare_pipeline(self):
        """0.33 allocates these in a warm-up that it skips on a CPU in eager mode."""
        runner = self.model_runner
        if runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=runner.dtype, device=runner.device
            )
