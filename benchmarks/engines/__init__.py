"""How well `replay` predicts real vLLM and SGLang, behind kneegate and behind HAProxy."""
