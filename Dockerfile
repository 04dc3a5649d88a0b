# docker build -t gendisc . && docker run --rm --gpus all -v "$PWD:/data" gendisc compare train.csv
FROM nvidia/cuda:13.0.1-base-ubuntu24.04

# Triton builds its launcher with a C compiler and Python's headers the first time that a kernel runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md gendisc.py /src/
COPY configs /src/configs
COPY gendisc_torch /src/gendisc_torch
RUN python3 -m venv /opt/gendisc && /opt/gendisc/bin/pip install --no-cache-dir /src

# Any user can write the caches, so that --user may name the owner of the mounted files.
RUN useradd --create-home gendisc && install -d -m 1777 /cache /data
ENV PATH=/opt/gendisc/bin:$PATH \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    MPLCONFIGDIR=/cache/matplotlib
USER gendisc
WORKDIR /data
ENTRYPOINT ["gendisc"]
CMD ["compare"]
