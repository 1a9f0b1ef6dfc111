# A CUDA-aware Open MPI, and what gpu/check needs. For a CUDA 12 driver, replace each 13 by 12.
name: mpicoll-gpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - openmpi=5
  - mpi4py>=4.1
  - pip
  - pip:
      - cupy-cuda13x
      - cuda-toolkit[cudart,nvrtc]==13.*
      - numba
      - ml_dtypes
      - pytest
      - pytest-mpi
