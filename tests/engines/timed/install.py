"""Installs both engines from their makers' wheels, and a model that is only a tokenizer."""

import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
HOME = HERE.parents[2] / ".engines/timed"
PYTHON, MODEL = HOME / "bin/python", HOME / "model"

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "vocab_size": 49152,
    "eos_token_id": 2,
    "max_position_embeddings": 2**18,
}


def install():
    """Do nothing if these very lists of packages are installed."""
    lists = {HERE / "libraries.txt": [], HERE / "engines.txt": ["--no-deps"]}
    wanted = "".join(path.read_text() for path in lists)
    stamp = HOME / "installed"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing vLLM and SGLang into {HOME}", file=sys.stderr)
    run(sys.executable, "-m", "venv", HOME)
    for path, flags in lists.items():
        pip = (PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts")
        run(*pip, "--only-binary", ":all:", *flags, "--requirement", path)
    files = ("tokenizer.json", "tokenizer_config.json")
    run(HOME / "bin/hf", "download", "--quiet", TOKENIZER, *files, "--local-dir", MODEL)
    (MODEL / "config.json").write_text(json.dumps(SHAPE))
    stamp.write_text(wanted)


def run(*command):
    subprocess.run(command, check=True)
