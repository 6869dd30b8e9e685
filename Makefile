PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

# $(call fetch,PROGRAMS,FOLDER,PACKAGES): unless the programs are there or on the PATH, install them in build/FOLDER.
fetch = for name in $(1); do test -x build/$(2)/bin/$$name || command -v $$name >/dev/null || missing=$$name; done; \
	test -z "$$missing" || { command -v micromamba >/dev/null \
		|| { echo "Put $$missing on the PATH, or micromamba to fetch it"; exit 1; }; \
	micromamba create --yes --quiet --prefix "$(CURDIR)/build/$(2)" --channel conda-forge $(3); }

# Keep the libraries that call home by default from doing so.
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export MLFLOW_DISABLE_TELEMETRY := true
export AWS_EC2_METADATA_DISABLED := true

.PHONY: demo test test-android test-production lint chromium services

demo: $(READY)
	$(BIN)/shrinkship demo $(ARGS)

test: $(READY) chromium
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# The Kotlin bridge, on a desktop JVM. Its tests start the real server and encoder from .venv.
test-android: $(READY)
	@$(call fetch,mvn javac,java,"maven=3" "openjdk=17")
	test ! -d build/java || export JAVA_HOME="$(CURDIR)/build/java/lib/jvm" PATH="$(CURDIR)/build/java/bin:$$PATH"; \
	mvn --batch-mode --no-transfer-progress -Dkotlin.compiler.daemon=false --file mobile_bridge/android verify $(ARGS)

# The tests that touch storage again, on a real PostgreSQL and S3 store, and those of faults and of deploy/.
ON_PRODUCTION ?= tests/production tests/deploy tests/registry tests/server tests/ops tests/client tests/backup tests/guard/test_guarding.py

test-production: $(READY) services
	$(BIN)/pytest -n 2 --dist loadfile --backend=production $(ON_PRODUCTION) $(ARGS)

services:
	@export PATH="$$PATH:/usr/sbin"; \
	{ ls /usr/lib/postgresql/*/bin/initdb || command -v initdb; } >/dev/null 2>&1 \
		&& command -v pgbouncer >/dev/null && command -v nginx >/dev/null && command -v openssl >/dev/null \
		|| { echo "A program is missing. On Debian: apt-get install postgresql pgbouncer nginx openssl"; exit 1; }
	@$(call fetch,weed,seaweedfs,"seaweedfs>=4.18")
	@$(call fetch,docker-compose kustomize,deploy-tools,docker-compose kustomize)

# Without a browser for the dashboard's tests, say so now and not after all the others have run.
chromium: $(READY)
	@$(BIN)/python -m tests.dashboard.chromium

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 -p shrinkship.cli -p shrinkship.client -p shrinkship_registry
	$(BIN)/lint-imports

include benchmarks/targets.mk

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[all]" --group dev
	touch $@
