UV := $(shell command -v uv || echo .uv/bin/uv)
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --constraints constraints.txt

.PHONY: install demo test test-slow test-engines test-install lint bench bench-sim gpu-check

install: .venv/.installed

demo: install
	$(BIN)/archspan train quickstart trainer.output_dir=runs/quickstart

# Tests start many processes, which must not each compile the source.
# glibc fills new memory with huge floats, so that a tensor that is read before it is set fails a test.
test: install
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 MALLOC_PERTURB_=128 $(BIN)/pytest --numprocesses 2 --dist loadgroup

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 2 --dist loadgroup

test-engines: install .engines/.installed
	$(BIN)/pytest -m engines

test-install: install
	$(BIN)/python tests/installed.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/speed.py $(ARGS)

bench-sim: install
	$(BIN)/python benchmarks/simulated_h100.py $(ARGS)

# PYTHON names an interpreter that has the dependencies already. Nothing is installed then.
gpu-check: $(if $(PYTHON),,install)
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(or $(PYTHON),$(BIN)/python) -m archspan gpu-check $(ARGS)

.venv/.installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing .venv
	$(INSTALL) --editable ".[mcp,tensorboard,wandb,mlflow]" --group dev
	touch $@

.engines/.installed: tests/install_engines.sh | $(UV)
	bash tests/install_engines.sh $(UV)
	touch $@

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv
