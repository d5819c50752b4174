"""Launch lines written for SGLang, vLLM and TensorRT-LLM."""
