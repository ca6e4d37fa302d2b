# The service and the command line. Trainers need only the SDK: pip install ./client
ARG PYTHON=3.12

# The full image has the compiler that the C extension needs. Both stages are one Debian, so they have one C library.
FROM python:${PYTHON}-bookworm AS wheels
COPY . /source
RUN pip wheel --no-cache-dir --wheel-dir /wheels /source

FROM python:${PYTHON}-slim-bookworm
RUN --mount=type=bind,from=wheels,source=/wheels,target=/wheels \
    pip install --no-cache-dir --no-index --find-links /wheels rollbook
# A new Docker volume takes its owner from this folder.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp rollbook \
    && install --directory --owner rollbook --group rollbook /data
# By number, or Kubernetes cannot tell that it is not root.
USER 10001:10001
# The last is for commands that are run inside the container, such as `rollbook runs`.
ENV ROLLBOOK_STORE=/data ROLLBOOK_CACHE=/data/_cache ROLLBOOK_HOST=0.0.0.0 ROLLBOOK_URL=grpc://127.0.0.1:7655
EXPOSE 7655 7656
ENTRYPOINT ["rollbook"]
CMD ["serve"]
