PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin

.PHONY: demo test test-engines lint

demo: .venv/installed
	$(BIN)/kneegate demo

test: .venv/dev-installed
	@tests/support/install-redis .venv/redis
	$(BIN)/pytest

test-engines: .venv/dev-installed $(if $(ENGINE_URL),,.engines/llama .engines/model.gguf)
	$(BIN)/pytest --timeout 1800 tests/engines

.engines/llama:
	$(CONDA) create --yes --quiet --prefix ./$@ --override-channels -c conda-forge 'llama.cpp=9222=cpu*'

.engines/model.gguf:
	$(PYTHON) -m venv .engines/tools
	.engines/tools/bin/pip install --quiet gguf huggingface_hub ml_dtypes safetensors
	.engines/tools/bin/python tests/engines/make_model.py $@

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed
