# An image with the `whimbrel` command, for the chart in deploy/helm. From the top of the checkout:
#
#   docker build --file deploy/Dockerfile --build-arg PACKAGES="numpy pandas" --tag whimbrel .
#
# Clients need the same minor version of Python as the image.
ARG PYTHON=3.12

FROM rust:1.95-bookworm AS rust

FROM python:${PYTHON}-bookworm AS build
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:${PYTHON}-slim-bookworm
ARG PACKAGES=""
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir /wheels/*.whl $PACKAGES && useradd --create-home --uid 1000 whimbrel
USER 1000
WORKDIR /home/whimbrel
ENTRYPOINT ["whimbrel"]
