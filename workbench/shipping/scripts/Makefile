# Builds main.cpp against the executorch wheel. For another machine, set CXX, and EXECUTORCH to that machine's wheel.
PYTHON ?= python3
EXECUTORCH ?= $(shell $(PYTHON) -c "import executorch; print(list(executorch.__path__)[0])")
SYSTEM ?= $(shell uname)
# The backend and the kernels register themselves on loading, so nothing refers to them. Apple's linker keeps them anyway.
ifneq ($(SYSTEM),Darwin)
LIBRARIES = -Wl,--no-as-needed
endif
LIBRARIES += -lexecutorch -lexecutorch_threadpool -lexecutorch_backend_xnnpack -lexecutorch_kernels_optimized

run_pte: main.cpp
	$(CXX) -std=c++17 -O2 main.cpp -o $@ -I"$(EXECUTORCH)/include" \
	  -I"$(EXECUTORCH)/include/executorch/runtime/core/portable_type/c10" \
	  -DC10_USING_CUSTOM_GENERATED_MACROS -DET_EVENT_TRACER_ENABLED -DET_USE_THREADPOOL \
	  -L"$(EXECUTORCH)/lib" -Wl,-rpath,"$(EXECUTORCH)/lib" $(LIBRARIES)
