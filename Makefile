# Each target installs what it needs into .venv, so Python 3.11 and make are enough.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-exporters test-keras test-optimum test-libraries test-arm test-cuda gpu lint benchmark clean

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

# Here and for the exporters, ARGS=--whole adds the cases that are not in CI's sample.
test: .venv/has-test
	$(BIN)/python -m pytest -n 2 -q $(ARGS)

# Some models iterate over sets, and the files that two processes export must name constants alike.
test-exporters: .venv/has-test .venv/has-exporters
	OMP_NUM_THREADS=1 PYTHONHASHSEED=0 $(BIN)/python -m pytest -n 2 -q tests/exporters $(ARGS)

# TensorFlow is large, and so has an environment of its own.
test-keras: .venv/has-test build/keras/written
	$(BIN)/python -m pytest -n 2 -q tests/exporters/test_keras_recurrences.py $(ARGS)

build/keras/written: tests/exporters/keras_cases.py | build/tensorflow/installed
	build/tensorflow/bin/python $< $(@D)
	@touch $@

build/tensorflow/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet tensorflow-cpu tf_keras tf2onnx
	@touch $@

# optimum needs an older transformers, and so has an environment of its own.
test-optimum: .venv/has-test build/optimum-cases/written
	$(BIN)/python -m pytest -n 2 -q tests/exporters/test_optimum_folders.py $(ARGS)

build/optimum-cases/written: tests/exporters/optimum_cases.py | build/optimum/installed
	HF_HUB_OFFLINE=1 build/optimum/bin/python $< $(@D)
	@touch $@

build/optimum/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'optimum-onnx[onnxruntime]' torch==2.13.0
	@touch $@

# ARGS=--time also times both engines, and ARGS=rapidocr runs one library.
test-libraries: build/libraries/installed
	build/libraries/bin/python tests/libraries/compare.py --optimum build/optimum $(ARGS)

# This environment ends up with no ONNX Runtime, and with links to optimum's PyTorch.
build/libraries/installed: tests/libraries/requirements.txt | build/optimum/installed
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $< --editable .
	$(@D)/bin/python -m pip uninstall --quiet --yes onnxruntime
	$(@D)/bin/python -m pip install --quiet --no-deps silero-vad==6.3 sentence-transformers==5.2.3
	for name in torch torchgen; do \
		ln -s $(CURDIR)/build/optimum/lib/*/site-packages/$$name $(@D)/lib/*/site-packages; done
	@touch $@

# On x86-64 Debian, under qemu. ARGS names other tests, and ARM_CPU=neoverse-v1 adds i8mm and bf16.
ARM_CPU ?= neoverse-n1
test-arm: build/arm/built
	PYTHONPATH=$(CURDIR)/src build/arm/$(ARM_CPU) -m pytest -q \
		$(or $(ARGS),tests/cpu tests/ops tests/onnx_io/lowerings tests/conformance)

build/arm/built: scripts/emulated_arm.py pyproject.toml | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/python $< $(@D)
	@touch $@

# Needs no GPU: the emulator, compiling for sm_80 and sm_90, and a stand-in for the driver.
test-cuda: .venv/has-test
	$(BIN)/python -m pytest -n 2 -q --whole tests/cuda $(ARGS)

# The emulator's tests on a real GPU, and then the benchmark, to which ARGS goes.
gpu: .venv/has-test .venv/has-exporters
	BENDAY_TEST_DEVICE=cuda $(BIN)/python -m pytest -n auto --maxprocesses 12 -q --whole tests/cuda
	$(BIN)/python -m benchmarks.gpu $(ARGS)

lint: .venv/has-test .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv build dist src/*.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
