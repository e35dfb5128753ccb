# Each target sets up what it needs in $(VENV). TORCH may hold pip's arguments for a particular torch build.
VENV ?= .venv
PYTHON ?=
TORCH ?=
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check

# Packages are installed uncompiled, so without a bytecode cache every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/mmfsod demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed-dev: EXTRAS := [dev]
$(VENV)/.installed $(VENV)/.installed-dev: requirements.txt setup.cfg pyproject.toml
	@PYTHON="$(PYTHON)" bash tools/create_venv.sh "$(VENV)"
	$(if $(TORCH),$(PIP) install --no-compile $(TORCH))
	$(PIP) install --no-compile -e ".$(EXTRAS)"
	@# mmcv asks for opencv-python, which needs libGL. Slim servers lack it.
	$(BIN)/python -c "import cv2" 2>/dev/null || { $(PIP) uninstall -y opencv-python && \
		$(PIP) install --force-reinstall --no-deps opencv-python-headless; }
	touch $(VENV)/.installed $@
