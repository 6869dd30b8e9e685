# `make bench-NAME` runs one benchmark, with ARGS as its arguments. `make bench` runs them all, the quick ones first.
# DATA is the folder of data sets. docs/measurements/README.md says which page has each benchmark's figures.

QUICK := bridge percentiles features selection guard analytics dashboard upload server stalls faults
SLOW := patches architectures operators trial soak compression real-size ablation updates pretrained
BENCHMARKS := $(addprefix bench-,$(QUICK) $(SLOW))
RUN = $(BIN)/python -m benchmarks.$(subst -,_,$(@:bench-%=%))
FLEET := build/fleet

programs = for name in $(1); do PATH="$$PATH:/usr/sbin" command -v $$name >/dev/null \
	|| { echo "$@ needs the program $$name. On Debian: apt-get install $(1)"; exit 1; }; done
data = for name in $(1); do test -f "$(DATA)/$$name" \
	|| { echo "$@ needs $$name: give its folder as DATA=FOLDER"; exit 1; }; done
fashion = test -d /usr/share/datasets/fashion-mnist \
	|| { echo "$@ needs Fashion-MNIST. On Debian: apt-get install dataset-fashion-mnist"; exit 1; }
families = test -d build/compression || { echo "$@ starts from what bench-compression leaves: run that first"; exit 1; }
REVIEWS := sst2_train.tsv sst2_dev.tsv sst2_test.tsv
TEXTS := conversation_train.txt conversation_test.txt

.PHONY: bench $(BENCHMARKS)

# One at a time, even with -j, as they go by the clock. One that cannot run does not stop the others.
bench: $(READY)
	@for target in $(BENCHMARKS); do printf '\n## %s\n\n' $$target; \
		$(MAKE) --no-print-directory $$target ARGS= || failed="$$failed $$target"; done; \
	test -z "$$failed" || { echo "These did not finish:$$failed"; exit 1; }

$(BENCHMARKS): $(READY)

bench-bridge bench-percentiles bench-features bench-stalls bench-faults bench-architectures bench-operators:
	$(RUN) $(ARGS)

bench-selection:
	@$(call data,help_fbnet_latency.csv help_fbnet_networks.csv)
	$(RUN) --data "$(DATA)" $(ARGS)

bench-guard:
	$(RUN) model $(ARGS)
	$(RUN) bridges $(ARGS)

# The pages are timed on the fleet that the views were, if it is there.
bench-analytics:
	rm -rf $(FLEET)
	$(RUN) --home $(FLEET) $(ARGS)

bench-dashboard:
	$(RUN) --home $(FLEET) $(ARGS)

bench-upload bench-soak: services
	$(RUN) $(ARGS)

bench-server: services
	@$(call programs,wrk nginx)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(RUN) $(ARGS)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(RUN) --postgres $(ARGS)

bench-patches:
	@$(call programs,bsdiff xdelta3 zstd)
	@$(fashion)
	$(RUN) $(ARGS)

bench-compression:
	@$(call data,cifar10_subset.npz lfw_64_grey.npz spoken_digits.zip $(TEXTS))
	@$(fashion)
	$(RUN) --data "$(DATA)" $(ARGS)

bench-real-size:
	@$(call data,imagenet_sample.zip $(REVIEWS) $(TEXTS))
	PATH="$(CURDIR)/$(BIN):$$PATH" $(RUN) --data "$(DATA)" $(ARGS)

bench-ablation:
	@$(call data,cifar10_subset.npz)
	$(RUN) --data "$(DATA)" $(ARGS)

bench-updates:
	@$(call data,$(REVIEWS) $(TEXTS))
	@$(fashion)
	@$(families)
	$(RUN) --data "$(DATA)" $(ARGS)

bench-trial:
	@$(call data,imagenet_sample.zip conversation_test.txt)
	$(RUN) --data "$(DATA)" $(ARGS)

bench-pretrained:
	@$(call data,cifar10_subset.npz)
	$(RUN) --data "$(DATA)" $(ARGS)
