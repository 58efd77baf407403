# Any image whose python3 is 3.11 or later and has the venv module.
ARG BASE_IMAGE=python:3.11-slim
# The image in which Phoenix is compiled. Its Python must be the same as the base image's.
ARG BUILD_IMAGE=${BASE_IMAGE}

FROM ${BUILD_IMAGE} AS build
# The compiler stays in this stage. If none can be had, Phoenix is installed in pure Python.
RUN packages=; \
    command -v cc || command -v gcc || command -v clang || packages="gcc libc6-dev"; \
    test -f "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" \
        || packages="$packages libpython3-dev"; \
    test -z "$packages" \
        || { apt-get update -qq && apt-get install -y -qq --no-install-recommends $packages; } \
        || echo "warning: cannot install $packages, so the C extension will not be built"
# 1 installs from deploy/wheels alone.
ARG PIP_NO_INDEX=0
ENV PIP_FIND_LINKS=/wheels PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source

# The dependencies get a layer of their own, which survives changes to the source.
COPY deploy/wheels /wheels
COPY pyproject.toml ./
RUN python3 -m venv /opt/phoenix \
    && python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > requirements.txt \
    && /opt/phoenix/bin/pip install --requirement requirements.txt

COPY LICENSE README.md ./
COPY build_hooks build_hooks
COPY phoenix phoenix
RUN /opt/phoenix/bin/pip install --no-deps .

# The user's packages come after Phoenix, which their list may name, and survive changes to their
# program. LICENSE is only there because COPY fails if it matches nothing.
COPY LICENSE deploy/app/*.txt app/
RUN if [ -f app/requirements.txt ]; then \
        /opt/phoenix/bin/pip install --requirement app/requirements.txt \
        && /opt/phoenix/bin/pip check; \
    fi

FROM ${BASE_IMAGE}
COPY --from=build /opt/phoenix /opt/phoenix
COPY --chown=1000:1000 examples /app/examples
COPY --chown=1000:1000 deploy/app /app
# A new volume takes its owner from the folder that it covers.
RUN mkdir -p /job /app/data && chown 1000:1000 /job /app /app/data
ENV PATH=/opt/phoenix/bin:$PATH
WORKDIR /app
USER 1000:1000
# No shell in between: the launcher is PID 1, gets `docker stop`'s SIGTERM and drains.
ENTRYPOINT ["phoenix-run"]
CMD ["examples/lu.py"]
