# The server, with no torch. From the repository's root: docker build -f deploy/Dockerfile -t shrinkship:0.1.0 .

FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY mobile_bridge/python mobile_bridge/python
COPY model_registry model_registry
COPY sdk_python sdk_python
COPY server server
RUN python -m venv /opt/shrinkship && /opt/shrinkship/bin/pip install --quiet --no-cache-dir ".[postgres,s3]"

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --no-create-home shrinkship && install -d -o 10001 -g 10001 /var/lib/shrinkship
COPY --from=build /opt/shrinkship /opt/shrinkship
ENV PATH=/opt/shrinkship/bin:/usr/local/bin:/usr/bin:/bin \
    PYTHONUNBUFFERED=1 \
    SHRINKSHIP_HOME=/var/lib/shrinkship \
    SHRINKSHIP_HOST=0.0.0.0 \
    SHRINKSHIP_PORT=8470
USER 10001:10001
EXPOSE 8470
ENTRYPOINT ["shrinkship"]
CMD ["serve"]
