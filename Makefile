PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

# Keep the libraries that call home by default from doing so.
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint chromium

demo: $(READY)
	$(BIN)/shrinkship demo $(ARGS)

test: $(READY) chromium
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# Without a browser for the dashboard's tests, say so now and not after all the others have run.
chromium: $(READY)
	@$(BIN)/python -m tests.dashboard.chromium

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[all]" --group dev
	touch $@
