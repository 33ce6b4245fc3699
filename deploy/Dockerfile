# From the root of the repository: docker build -f deploy/Dockerfile -t sweetspot-gateway .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE NOTICE ./
COPY sweetspot sweetspot
COPY serving serving
COPY salicache salicache
# The project's own file states the versions.
# hadolint ignore=DL3013
RUN python -m venv /opt/sweetspot && /opt/sweetspot/bin/pip install --no-cache-dir ".[postgres]"

FROM python:3.12-slim
COPY --from=build /opt/sweetspot /opt/sweetspot
# HOME holds the downloaded tokenizers. The nvml meter needs only the driver's utility library.
ENV PATH=/opt/sweetspot/bin:$PATH HOME=/tmp NVIDIA_DRIVER_CAPABILITIES=utility
USER 10001:10001
EXPOSE 8080
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health/live', timeout=5)"]
ENTRYPOINT ["sweetspot"]
CMD ["serve", "--config", "/etc/sweetspot/gateway.yaml"]
