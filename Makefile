PYTHON ?= python3
# mpich, openmpi, or system for the MPI that is on the PATH
MPI ?= mpich
BIN := .venv/bin
COMMA := ,
EXTRAS := dev$(if $(filter-out system,$(MPI)),$(COMMA)$(MPI))

.PHONY: setup demo docs test test-failures test-tutorials test-notebooks test-tex test-slurm lint bench bench-gpu papers

setup: .venv/.installed

.venv/.installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

demo: setup
	$(BIN)/mpiunlearn study demo-study --out runs/demo-study

docs: setup
	$(BIN)/python docs/generate.py
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# These mostly wait for timeouts, so more of them fit on two cores.
test-failures: setup
	$(BIN)/pytest -m failure --numprocesses 3 --dist worksteal

test-tutorials: setup
	$(BIN)/pytest -m tutorial --numprocesses 2

test-notebooks: setup
	$(BIN)/pytest -m notebook

test-tex: setup
	$(BIN)/pytest -m tex

test-slurm: setup
	tests/private_slurm.sh $(BIN)/pytest -m cluster

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup .venv-pfl/.installed .venv-flower/.installed
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/versus_peers.py .venv-pfl/bin/python .venv-flower/bin/python
	PYTHONPATH=tests $(BIN)/python benchmarks/protocol_scale.py

bench-gpu: setup
	$(BIN)/python benchmarks/gpu.py

# Both papers' experiments. ONLY picks some by name, and SET overrides keys; a job script sets PLACE.
DATA ?= data
OUT ?= runs/papers
ONLY ?= *

# With exec, the signal that stops a job reaches the run.
papers: setup
	exec $(BIN)/python benchmarks/papers.py "$(DATA)" "$(OUT)" $(PLACE) $(SET) --only $(ONLY:%='%')

PEER_pfl := pfl
PEER_flower := flwr[simulation]

.venv-%/.installed: .venv/.installed
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "$(PEER_$*)" "$$($(BIN)/pip freeze | grep '^torch==')"
	touch $@
