PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs quick test slow gpu check bench

demo: .venv/.demo
	$(BIN)/muster run -n 2 examples/byte_gpt.py
	@printf '%s\n' '' 'What to try next:' \
	  '  source .venv/bin/activate    put muster on your PATH' \
	  '  muster ps                    list your runs' \
	  '  muster report                write this run as an HTML page' \
	  '  less docs/tutorial.md        see a failure, a hang and a restart, in five minutes'

docs: .venv/.dev
	$(BIN)/python scripts/generate_reference.py
	$(BIN)/mkdocs build --strict

test: .venv/.dev .venv/.sky .venv/.kubernetes
	$(BIN)/pytest -n 2 $(PYTEST_ARGS)

# It needs no root, Slurm or Docker, and takes two to four minutes on two cores.
quick: .venv/.dev
	$(BIN)/pytest -n 2 -m 'not (slow or integration or root or slurm or docker or kubernetes)' $(PYTEST_ARGS)

slow: .venv/.dev .venv/.kubernetes .venv/.s3 .venv/.clouds .venv/.apptainer .venv/.cuda
	$(BIN)/pytest -m slow $(PYTEST_ARGS)

# It installs nothing: PYTHON must have a GPU build of torch, and Muster comes from src/.
gpu:
	$(PYTHON) -m tests.gpu $(GPU_ARGS)

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python benchmarks/launch.py

.venv/.demo: pyproject.toml requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint requirements-dev.txt torch numpy --editable .
	touch $@

.venv/.dev: .venv/.demo
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable ".[train]"
	touch $@

# SkyPilot pins much, so it has an environment of its own.
.venv/.sky: | .venv/.demo
	$(PYTHON) -m venv .venv/sky
	.venv/sky/bin/pip install --quiet --no-compile skypilot==0.14.1 --editable ".[sky]"
	touch $@

.venv/.clouds: .venv/.sky
	.venv/sky/bin/pip install --quiet "skypilot[aws,slurm,remote]==0.14.1" "moto[server]" setuptools wheel
	touch $@

# The CUDA build of torch, about 5 GB, for the warm start's test. That test needs no GPU.
.venv/.cuda: | .venv/.demo
	$(PYTHON) -m venv .venv/cuda
	.venv/cuda/bin/pip install --quiet --no-compile torch==2.14.1 transformers==5.24.1 accelerate==1.16.0 peft==0.22.0
	.venv/cuda/bin/pip install --quiet --no-compile --no-deps --target .venv/cuda/extra/site-packages torchao==0.18.0
	touch $@

# Debian has no Kubernetes daemons. Without micromamba, their tests skip.
.venv/.kubernetes: | .venv/.demo
	-micromamba create --quiet --yes --prefix $(CURDIR)/.venv/kubernetes --channel conda-forge \
	  kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 etcd coredns && touch $@

.venv/.s3: | .venv/.demo
	-micromamba create --quiet --yes --prefix $(CURDIR)/.venv/s3 --channel conda-forge seaweedfs rclone && touch $@

# Debian has no Apptainer. Without micromamba, its tests skip.
.venv/.apptainer: | .venv/.demo
	-micromamba create --quiet --yes --prefix $(CURDIR)/.venv/apptainer --channel conda-forge apptainer && touch $@
