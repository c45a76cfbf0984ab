"""Real vLLM and SGLang without a GPU: the forward pass only waits as long as a profile says."""
