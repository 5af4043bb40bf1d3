# conda env create -f environment.yml && conda activate judgelab
# make then installs into this environment, at the versions in requirements.lock.
name: judgelab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - --constraint requirements.lock
      - --editable .
