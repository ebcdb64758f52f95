# One image for `strop server` and `strop worker`. Build it from the root of a checkout.
FROM python:3.11.14-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY strop strop
COPY activities activities
COPY workers workers
COPY workflows workflows
RUN python -m venv /opt/strop && /opt/strop/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11.14-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl git openssh-client \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 strop \
    && install -d -o strop -g strop -m 700 /var/lib/strop /var/cache/strop /var/cache/strop/environments
COPY --from=build /opt/strop /opt/strop
ENV PATH=/opt/strop/bin:$PATH STROP_HOME=/var/lib/strop XDG_CACHE_HOME=/var/cache PYTHONUNBUFFERED=1
USER 10001
WORKDIR /var/lib/strop
# Fetched now, so that a container starts with no download.
RUN python -c "from strop import programs; programs.find('bwrap')" && rm -rf /var/cache/strop/downloads
ENTRYPOINT ["strop"]
CMD ["--help"]
