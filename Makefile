# Shorthand for CMake. Whatever else is needed is installed into $(VENV).
#
#   make                 the library, the C tests and the examples
#   make run [TEXT=...]  train a small transformer on a text file
#   make generate        answer PROMPT="..." from C, with a pretrained model or MODEL=...;
#                        DEVICE=cuda runs it on a GPU, and TEMPERATURE=0.8 samples
#   make test            the C and Python tests
#   make test-packages   install with CMake and pip, and use the result; ARGS=--full for every way
#   make test-emulated   the C tests on other processors, under qemu; ARGS=--full for all of them
#   make test-sanitized  the C tests under sanitizers, and the fuzzer; ARGS=--full for longer
#   make test-card       test this machine's GPU, and time the kernels for cards other than Hopper
#   make bench [ARGS=]   the benchmark
#   make lint            formatters, linters and type checks

BUILD ?= build
VENV ?= .venv
JOBS ?= $(shell nproc)
TEXT ?= README.md docs/*.md include/epifuse.h
PROMPT = What is a transformer?
DEVICE = cpu
TEMPERATURE = 0

# A file's name or a prompt may hold any character, so these reach the shell unexpanded, and no
# other make.
export TEXT_AS_GIVEN := $(value TEXT)
export PROMPT_AS_GIVEN := $(value PROMPT)
export MODEL_AS_GIVEN := $(value MODEL)
unexport TEXT PROMPT MODEL
MAKEOVERRIDES =

MAKEFLAGS += --no-print-directory
PROVIDE = VENV=$(VENV) tools/provide
WITH_TOOLS = PATH="$(abspath $(VENV))/bin:$$PATH"
CMAKE = $(WITH_TOOLS) cmake
# CMake itself reads these only for a new build folder.
CUDA_FLAGS = $(if $(EPIFUSE_CUDA),-DEPIFUSE_CUDA=$(EPIFUSE_CUDA)) \
    $(if $(EPIFUSE_CUDA_ARCHITECTURES),"-DEPIFUSE_CUDA_ARCHITECTURES=$(EPIFUSE_CUDA_ARCHITECTURES)")
PYTHON = PYTHONPATH=$(BUILD)/python $(VENV)/bin/python
WITH_PYTHON = -DEPIFUSE_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python

.PHONY: all run generate test test-packages test-emulated test-sanitized test-card bench lint clean

all:
	@$(PROVIDE) cmake
	@$(CMAKE) -B $(BUILD) $(CUDA_FLAGS) $(CMAKE_FLAGS)
	@$(CMAKE) --build $(BUILD) -j $(JOBS) $(addprefix --target ,$(TARGETS))

# The example runs on the CPU, and the CUDA kernels take minutes to compile. A TEXT that is not
# the name of a file is a list of names and patterns.
run:
	@$(MAKE) BUILD=$(BUILD)/cpu-only CMAKE_FLAGS=-DEPIFUSE_CUDA=OFF TARGETS=byte_model
	@text=$$TEXT_AS_GIVEN; case $$text in "~/"*) text=$$HOME/$${text#??};; esac; \
	if [ -e "$$text" ]; then set -- "$$text"; else set -- $$text; fi; \
	$(BUILD)/cpu-only/examples/byte_model "$$@"

ON_CUDA = $(filter cuda,$(DEVICE))
GENERATE_BUILD = $(BUILD)$(if $(ON_CUDA),,/cpu-only)
generate:
	@$(MAKE) BUILD=$(GENERATE_BUILD) $(if $(ON_CUDA),,CMAKE_FLAGS=-DEPIFUSE_CUDA=OFF) TARGETS=generate
	@$(PROVIDE) generate
	@$(VENV)/bin/python examples/generate.py $${MODEL_AS_GIVEN:+"--model=$$MODEL_AS_GIVEN"} \
	    --device="$(DEVICE)" --temperature="$(TEMPERATURE)" \
	    -- $(GENERATE_BUILD)/examples/generate "$$PROMPT_AS_GIVEN"

# Two processes share the Python tests, file by file, so idle threads must not spin.
test:
	@$(PROVIDE) test
	@$(MAKE) CMAKE_FLAGS="$(CMAKE_FLAGS) $(WITH_PYTHON)"
	@$(WITH_TOOLS) ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest tests/python -n 2 --dist loadfile

test-packages: all
	@$(PROVIDE) test
	$(WITH_TOOLS) python -m pytest tests/packaging -n 2 --dist loadfile --build=$(BUILD) $(ARGS)

test-emulated: all
	$(WITH_TOOLS) tools/emulate $(ARGS) $(BUILD)

test-sanitized:
	@$(PROVIDE) cmake
	$(WITH_TOOLS) tools/sanitize $(ARGS) $(BUILD)

test-card:
	@$(PROVIDE) bench
	@$(MAKE) CMAKE_FLAGS="$(CMAKE_FLAGS) $(WITH_PYTHON)"
	$(BUILD)/tests/epifuse_tests cuda --quick
	$(PYTHON) -m bench --set cards --device cuda

bench:
	@$(PROVIDE) bench
	@$(MAKE) CMAKE_FLAGS="$(CMAKE_FLAGS) $(WITH_PYTHON)"
	$(PYTHON) -m bench $(ARGS)

lint:
	@$(PROVIDE) cmake lint
	@$(CMAKE) -B $(BUILD)/lint $(CUDA_FLAGS) $(CMAKE_FLAGS) $(WITH_PYTHON) -DEPIFUSE_FUZZER=ON
	@$(WITH_TOOLS) tools/lint $(BUILD)/lint

clean:
	rm -rf $(BUILD)
