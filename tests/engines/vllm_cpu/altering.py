"""A vLLM worker extension, for the control that shows that transferred KV decides the output."""


class Altering:
    def zero_kv(self):
        for tensor in self.model_runner.kv_caches:
            tensor.detach().numpy().fill(0)
