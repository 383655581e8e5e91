# Only sets things up: tox.ini names the checks.
PYTHON ?= python3
VENV := .venv
EXTRAS ?= rtx,modelopt,torchao,hf,serve,torchserve,triton,dev

.PHONY: install demo test test-all

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

demo: install
	$(VENV)/bin/python examples/demo.py

test: install
	$(VENV)/bin/tox run -e lint,types,cpu

test-all: install
	$(VENV)/bin/tox run -e lint,types,all
