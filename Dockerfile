# An image that serves one shard. Only the first stage has a compiler.
FROM python:3.12 AS build
COPY . /stepwire
RUN pip wheel --wheel-dir /wheels /stepwire

FROM python:3.12-slim
COPY --from=build /wheels /wheels
RUN pip install --no-index /wheels/*.whl
ENTRYPOINT ["stepwire", "serve", "--listen", "tcp://0.0.0.0:7070"]
