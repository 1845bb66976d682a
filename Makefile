PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test install

demo: install
	$(BIN)/python tune.py benchmarks/workloads/depthwise.txt --seconds 45 \
		--records build/records.jsonl --out build/kernels
	$(BIN)/python examples/call_library.py build/kernels

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# PyTorch is the tests' independent reference.
$(VENV)/.test: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[test]' torch==2.13.0
	touch $@
