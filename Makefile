PYTHON ?= python3
BIN := .venv/bin
# This file's name identifies the interpreter, so that another one rebuilds .venv.
VENV := .venv/.python-$(shell $(PYTHON) -c 'import sys; print(sys.base_prefix, sys.version)' | cksum | cut -d' ' -f1)

.PHONY: setup demo test test-cuda assemble-A100 assemble-H100 interpret lint

setup: .venv/.installed

$(VENV):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("error: $(PYTHON) is Python %d.%d, and bos-override needs 3.15 or later; run `make setup PYTHON=python3.15`" % sys.version_info[:2])'
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/.installed: $(VENV) requirements.txt
	$(BIN)/pip install -r requirements.txt
	touch $@

demo: setup
	$(BIN)/python -m tools.demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile

# The CUDA step with no GPU; `make -j2 test-cuda` takes half as long.
CUDA_TEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -rP
test-cuda: interpret assemble-A100 assemble-H100

interpret: setup
	TRITON_INTERPRET=1 $(CUDA_TEST) tests/cuda/test_interpreted.py

assemble-A100 assemble-H100: assemble-%: setup
	GPU=$* $(CUDA_TEST) tests/cuda/test_full_size.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
